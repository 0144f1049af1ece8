// The passes, in order.
#include "compiler/compile.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "check/check.h"
#include "compiler/bind.h"
#include "compiler/dump.h"
#include "compiler/encode.h"
#include "compiler/explain.h"
#include "compiler/hoist.h"
#include "compiler/multicast.h"
#include "compiler/overlay.h"
#include "compiler/place.h"
#include "graph/declare.h"
#include "isa/require.h"

namespace headrace {
namespace {

void require_machine(const Machine& machine) {
  // Half is for slots, and a matvec may hold two tiles of x and one of weights.
  constexpr uint32_t kLeastLocalBytes = 2 * 3 * kTileBytes;
  require(machine.cores >= 1, "a machine needs at least one core");
  require(machine.streams >= 1 && machine.streams <= kMaxStreams, "a core has 1 or 2 streams, not {}",
          machine.streams);
  require(machine.local_bytes >= kLeastLocalBytes && machine.local_bytes <= Place::kMaxOffset,
          "a core needs {} to {} bytes of local memory, not {}", kLeastLocalBytes, Place::kMaxOffset,
          machine.local_bytes);
}

/// A path that a schedule insists on must have been taken.
void require_paths(const compiler::Draft& draft, const CompileOptions& options) {
  using compiler::Where;
  for (uint32_t number = 0; number < draft.graph.nodes().size(); ++number) {
    const Node& node = draft.graph[Value{number}];
    const auto pinned = options.pinned.find(node.name);
    if (pinned == options.pinned.end() || !pinned->second.insists) continue;
    const compiler::Home home = draft.homes[Value{number}];
    const bool is_stored = home.where == Where::kGlobal || home.where == Where::kSource;
    require(pinned->second.path != Path::kArena || !is_stored, "`{}` cannot be fused: {}", node.name,
            home.is_needed_globally || !node.op
                ? "it is an input or an output, or is read or written as tiles"
                : "it would not fit the arena beside what uses it");
    require(pinned->second.path != Path::kTiles || home.tiled || home.is_needed_globally ||
                home.where == Where::kNowhere,
            "`{}` cannot be staged in slots: nothing that uses it takes tiles", node.name);
  }
}

}  // namespace

Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options,
                CompileReport* report) {
  using namespace compiler;
  require_machine(machine);
  const std::string_view wanted = report != nullptr ? report->dump_after : std::string_view();
  require(wanted.empty() || std::ranges::count(kPasses, wanted) != 0,
          "there is no pass `{}`; the passes are {}", wanted, fmt::join(kPasses, ", "));
  const auto after = [&](std::string_view pass, const auto&... result) {
    if (pass == wanted) report->dump = dump(result...);
  };

  // The first three run once for each plan that is tried.
  std::vector<Trial> trials;
  const Draft draft = refine(graph, machine, options, trials);
  after("rewrite", draft.graph);
  after("fuse", draft.graph, draft.homes);
  after("tile", draft.graph, draft.stages);

  require_paths(draft, options);
  std::vector<Task> tasks = place(draft.graph, draft.homes, machine, draft.stages);
  after("place", draft.graph, tasks);
  hoist(draft.graph, draft.homes, machine, tasks);
  after("hoist", draft.graph, tasks);
  Program program = header_for(tasks, machine, draft.cost.prefetches, options.slots);
  bind(draft.graph, options, tasks, program);
  after("bind", program);
  overlay(draft.graph, tasks, program);
  after("overlay", program);
  std::vector<TaskCode> codes = assign_flows(tasks, program, options);
  after("flows", draft.graph, tasks, codes, program);
  const Pruned pruned = prune(tasks, program, codes);
  after("prune", draft.graph, tasks, codes, program);
  multicast(draft.graph, machine, draft.plan, tasks, codes, program);
  after("multicast", draft.graph, tasks, codes, program);
  const std::vector<Section> memory = order_for_slots(tasks, codes, program, machine.cores);
  after("slots", memory, program);
  encode(tasks, std::move(codes), memory, program);
  declare_meaning(draft.graph, program);
  after("encode", program);

  if (const auto finding = options.check ? check_program(program) : std::nullopt) {
    throw DeviceError("the checker refuses the compiled program: " + to_text(program, *finding));
  }
  if (report != nullptr) report->explanation = explain(draft, trials, tasks, pruned, program);
  return program;
}

double predict(const Graph& graph, const Machine& machine, const CompileOptions& options,
               std::optional<uint32_t> positions) {
  require_machine(machine);
  std::vector<compiler::Trial> trials;
  const compiler::Draft draft = compiler::refine(graph, machine, options, trials);
  if (!positions) return draft.cost.step_ns;
  CompileOptions as_run = options;
  as_run.positions = *positions;
  as_run.prefetch = draft.cost.prefetches;
  return compiler::estimate(draft.graph, machine, draft.stages, as_run).step_ns;
}

}  // namespace headrace
