#include <algorithm>
#include <span>

#include "isa/address.h"
#include "isa/operands.h"
#include "isa/pool.h"
#include "isa/require.h"
#include "isa/validate_parts.h"

namespace headrace {
namespace {

void check_claims(std::span<const Uop> section, uint32_t pools) {
  uint32_t claimed = 0, depth = 0;
  for (const Uop& uop : section) {
    if (uop.opcode == Opcode::kLoop) depth += 1;
    if (uop.opcode == Opcode::kEnd) depth -= 1;
    if (uop.opcode != Opcode::kClaim) continue;
    require(depth == 0, "a `claim` cannot be in a loop");
    require(claimed < pools, "a section has more claims than there are pools, which is {}", pools);
    require(uop.control.reg == 0 && std::cmp_equal(uop.control.immediate, claimed),
            "a section must claim the pools in order, and `claim {}` comes next", claimed);
    claimed += 1;
  }
  require(claimed == pools, "each section of each core must claim every pool, but one lacks `claim {}`",
          claimed);
}

}  // namespace

void validate_split(const Uop& uop, uint32_t stream) {
  require(stream != kVectorStream || !(takes_slots(uop.opcode) || is_matrix_work(uop)),
          "stream {} of a wide program has no µop that can take tiles", kVectorStream);
  if (uop.kind() != UopKind::kCompute) return;
  const OpcodeInfo& info = info_of(uop);
  require(!info.needs_both_units, "`{}` needs both execution units, and so `streams 1`", info.name);
  const std::string_view limit = Signature(uop).needs_both_units;
  require(limit.empty(), "with two streams, a `{}` {}", info.name, limit);
}

void validate_claims(const Program& program, const CoreProgram& core) {
  check_claims(core.memory, program.pools());
  for (const std::vector<Uop>& section : core.compute) check_claims(section, program.pools());
}

void validate_task(const Program& program, uint32_t number) {
  const PooledTask& task = program.tasks[number];
  require(program.cluster == 1, "a program with tasks cannot have clusters");
  const auto is_store = [](const Uop& uop) { return uop.kind() == UopKind::kStore; };
  require(std::ranges::count_if(task.memory, is_store) == 1 && is_store(task.memory.back()),
          "a task has one store, which ends its memory section");
  const uint32_t stream = stream_of(task);
  for (const Uop& uop : task.memory) {
    require(uop.opcode != Opcode::kClaim, "a task cannot `claim`");
    if (!uop.is_memory()) continue;
    require(uop.stream == stream, "all µops of a task serve one stream");
    require(uop.opcode != Opcode::kLoadHandoff && uop.opcode != Opcode::kStoreHandoff,
            "a task cannot use a handoff, which has no counter to make it ready");
    require(uop.memory.wait == kNone || uop.memory.plane_reg == 0,
            "no register may choose the plane of a counter that a task waits for");
  }
  for (uint32_t own = 0; own < program.streams; ++own) {
    require(own == stream || task.compute[own].empty(), "all µops of a task serve one stream");
    require(std::ranges::count(task.compute[own], Opcode::kClaim, &Uop::opcode) == 0,
            "a task cannot `claim`");
  }
  const size_t counters = counters_awaited(task).size();
  require(counters <= kMaxTaskWaits, "the task waits for {} counters; the limit is {}", counters,
          kMaxTaskWaits);
}

}  // namespace headrace
