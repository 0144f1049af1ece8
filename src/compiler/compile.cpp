// The passes, in order.
#include "compiler/compile.h"

#include <utility>

#include "check/check.h"
#include "compiler/bind.h"
#include "compiler/encode.h"
#include "compiler/flows.h"
#include "compiler/fuse.h"
#include "compiler/hoist.h"
#include "compiler/prune.h"
#include "compiler/tile.h"
#include "graph/declare.h"
#include "isa/require.h"

namespace headrace {

Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options) {
  // Half is for slots, and a matvec may hold two tiles of x and one of weights.
  constexpr uint32_t kLeastLocalBytes = 2 * 3 * kTileBytes;
  require(machine.cores >= 1, "a machine needs at least one core");
  require(machine.streams >= 1 && machine.streams <= kMaxStreams, "a core has 1 or 2 streams, not {}",
          machine.streams);
  require(machine.local_bytes >= kLeastLocalBytes && machine.local_bytes <= Place::kMaxOffset,
          "a core needs {} to {} bytes of local memory, not {}", kLeastLocalBytes, Place::kMaxOffset,
          machine.local_bytes);

  Program program;
  const compiler::Homes homes = compiler::fuse(graph, machine);
  std::vector<compiler::Task> tasks = compiler::tile(graph, homes, machine);
  compiler::hoist(graph, homes, machine, tasks);
  compiler::bind(graph, tasks, program);
  std::vector<compiler::TaskCode> codes = compiler::assign_flows(tasks, program);
  compiler::prune(tasks, codes);
  compiler::encode(tasks, std::move(codes), machine, program);
  declare_meaning(graph, program);

  if (const auto finding = options.check ? check_program(program) : std::nullopt) {
    throw DeviceError("the checker refuses the compiled program: " + to_text(program, *finding));
  }
  return program;
}

}  // namespace headrace
