#include <algorithm>
#include <optional>
#include <utility>

#include "compiler/lower.h"
#include "compiler/passes.h"
#include "isa/operands.h"

namespace headrace::compiler {
namespace {

/// Hoisting a larger result would keep a load unit polling or reading while other loads need it.
constexpr uint32_t kSmallBytes = 1024;

/// What a task uses of its stream's arena: everything below `low`, and [begin, end) for hoisted operands.
struct Extent {
  uint32_t low = 0, begin = 0, end = 0;
};

uint32_t size_of(const MemoryUop& load) {
  const Operand operand = operands_of(load.uop).front();
  return operand.rows * std::max<uint32_t>(operand.place.pitch(), operand.row_bytes());
}

/// Chooses the task's hoisted operands, and where they go.
Extent plan(const Graph& graph, Task& task, const Extent& previous, uint32_t limit) {
  if (task.operands.empty()) return {};
  // Between operands of equal size, the one that another task computes is not hoisted.
  const MemoryUop& largest = *std::ranges::max_element(task.operands, {}, [&](const MemoryUop& load) {
    return std::pair{size_of(load), graph[load.data].op != nullptr};
  });
  for (const bool large_inputs : {true, false}) {
    std::vector<bool> hoisted;
    uint32_t bytes = 0;
    for (const MemoryUop& load : task.operands) {
      hoisted.push_back(&load != &largest && !load.index &&
                        (size_of(load) <= kSmallBytes || (large_inputs && !graph[load.data].op)));
      if (hoisted.back()) bytes += size_of(load);
    }

    const auto low = static_cast<uint32_t>(task.arena_bytes) - bytes;
    uint32_t begin = std::max(low, previous.low);
    if (begin < previous.end && previous.begin < begin + bytes) begin = previous.end;
    if (bytes == 0 || begin + bytes > limit) continue;
    task.hoisted = std::move(hoisted);
    task.hoisted_offset = begin;
    return {.low = low, .begin = begin, .end = begin + bytes};
  }
  return {.low = static_cast<uint32_t>(task.arena_bytes)};
}

/// The most arena that a stream can have without costing the core a slot.
uint32_t free_limit(const Machine& machine, const std::vector<Task>& tasks) {
  uint64_t most = 0;
  for (const Task& task : tasks) most = std::max(most, task.arena_bytes);
  const uint32_t others = arena_offset(machine, machine.streams - 1);
  const uint32_t beside = machine.local_bytes - slots_beside(others + most, machine) * kTileBytes - others;
  return std::min(beside, arena_budget(machine));
}

}  // namespace

void hoist(const Graph& graph, const Homes& homes, const Machine& machine, std::vector<Task>& tasks) {
  std::vector<std::optional<Extent>> latest(size_t{machine.cores} * machine.streams);
  const uint32_t limit = free_limit(machine, tasks);
  for (Task& task : tasks) {
    // A stream's first task hoists nothing: it follows the previous step's last, whose extent is unknown.
    std::optional<Extent>& previous = latest[task.core * machine.streams + task.stream];
    previous = previous ? plan(graph, task, *previous, limit)
                        : Extent{.low = static_cast<uint32_t>(task.arena_bytes)};
    if (!task.hoisted.empty()) lower(graph, homes, machine, task);
  }
}

}  // namespace headrace::compiler
