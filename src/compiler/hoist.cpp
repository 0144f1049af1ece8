#include "compiler/hoist.h"

#include <algorithm>
#include <optional>

#include "compiler/lower.h"
#include "isa/operands.h"

namespace headrace::compiler {
namespace {

/// A larger operand would take room from the slots.
constexpr uint32_t kMaxHoistedBytes = 1024;

/// What a task uses of its stream's arena: everything below `low`, and [begin, end) for hoisted operands.
struct Extent {
  uint32_t low = 0, begin = 0, end = 0;
};

uint32_t size_of(const MemoryUop& load) {
  const Operand operand = operands_of(load.uop).front();
  return operand.rows * std::max<uint32_t>(operand.place.pitch(), operand.row_bytes());
}

/// Chooses the task's hoisted operands, and where they go.
Extent plan(Task& task, const Extent& previous, uint32_t budget) {
  const auto low = static_cast<uint32_t>(task.arena_bytes);
  const MemoryUop& largest = *std::ranges::max_element(task.operands, {}, size_of);
  std::vector<bool> hoisted;
  uint32_t bytes = 0;
  for (const MemoryUop& load : task.operands) {
    hoisted.push_back(&load != &largest && size_of(load) <= kMaxHoistedBytes);
    if (hoisted.back()) bytes += size_of(load);
  }

  uint32_t begin = std::max(low, previous.low);
  if (begin < previous.end && previous.begin < begin + bytes) begin = previous.end;
  if (bytes == 0 || begin + bytes > budget) return {.low = low};
  task.hoisted = std::move(hoisted);
  task.hoisted_offset = begin;
  return {.low = low, .begin = begin, .end = begin + bytes};
}

}  // namespace

void hoist(const Graph& graph, const Homes& homes, const Machine& machine, std::vector<Task>& tasks) {
  std::vector<std::optional<Extent>> latest(size_t{machine.cores} * machine.streams);
  for (Task& task : tasks) {
    // A stream's first task follows its last, whose extent is not known yet.
    std::optional<Extent>& previous = latest[task.core * machine.streams + task.stream];
    previous = previous ? plan(task, *previous, arena_budget(machine))
                        : Extent{.low = static_cast<uint32_t>(task.arena_bytes)};
    if (!task.hoisted.empty()) lower(graph, homes, machine, task);
  }
}

}  // namespace headrace::compiler
