#include <algorithm>
#include <deque>
#include <optional>
#include <span>
#include <tuple>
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
  // Between operands of equal size, the one that another task computes is not hoisted. Nor is one such if all
  // of them are small, since a larger input of the graph would then queue behind their waits.
  const auto is_computed = [&](const MemoryUop& load) { return graph[load.data].op != nullptr; };
  const bool are_small = std::ranges::all_of(task.operands, [&](const MemoryUop& load) {
    return !is_computed(load) || size_of(load) <= kSmallBytes;
  });
  const MemoryUop& largest = *std::ranges::max_element(task.operands, {}, [&](const MemoryUop& load) {
    return std::tuple{are_small && is_computed(load), size_of(load), is_computed(load)};
  });
  for (const bool large_inputs : {true, false}) {
    std::vector<bool> hoisted;
    uint32_t bytes = 0;
    for (const MemoryUop& load : task.operands) {
      hoisted.push_back(&load != &largest && !load.index &&
                        (size_of(load) <= kSmallBytes || (large_inputs && !is_computed(load))));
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

/// Puts the whole task at the one of `starts` that is clear of the most tasks just before it, whose extents
/// are `recent`. Only compute µops touch a scratch, and they run in order, so the tasks may share one.
std::optional<Extent> plan_whole(Task& task, const std::deque<Extent>& recent,
                                 std::span<const uint32_t> starts, uint32_t limit) {
  const uint32_t floor = task.shared_scratch, bytes = static_cast<uint32_t>(task.arena_bytes) - floor;
  const auto overtaken = [&](uint32_t begin) {
    const auto meets = [&](const Extent& own) {
      return begin < own.low || (begin < own.end && own.begin < begin + bytes);
    };
    return begin + bytes > limit ? 0 : std::ranges::find_if(recent, meets) - recent.begin();
  };
  const uint32_t begin = std::ranges::max(starts, {}, overtaken);
  if (task.operands.empty() || overtaken(begin) == 0) return std::nullopt;
  task.hoisted.assign(task.operands.size(), true);
  task.overtakes = overtaken(begin);
  task.hoisted_offset = begin;
  task.is_all_hoisted = true;
  return begin == floor ? Extent{.low = floor + bytes} : Extent{floor, begin, begin + bytes};
}

/// Whether a task's operands are most likely ready while the one before it runs, so that none is polled for
/// long.
bool follows_closely(const Graph& graph, const Task& task, const Task& before) {
  return task.shared_scratch == before.shared_scratch &&
         (task.root == before.root || (task.is_grouped_skinny(graph) && before.is_grouped_skinny(graph)));
}

/// The most arena that a stream can have without costing the core a slot.
uint32_t free_limit(const Machine& machine, uint32_t most) {
  const uint32_t others = arena_offset(machine, machine.streams - 1);
  const uint32_t beside = machine.local_bytes - slots_beside(others + most, machine) * kTileBytes - others;
  return std::min(beside, arena_budget(machine));
}

}  // namespace

void hoist(const Graph& graph, const Homes& homes, const Machine& machine, std::vector<Task>& tasks) {
  struct Latest {
    const Task* task = nullptr;
    std::deque<Extent> extents;  // its own, and then those of the tasks that it follows closely
  };
  std::vector<Latest> latest(size_t{machine.cores} * machine.streams);
  uint32_t most = 0;
  PerNode<uint32_t> largest(graph);
  for (const Task& task : tasks) {
    largest[task.root] = std::max(largest[task.root], static_cast<uint32_t>(task.arena_bytes));
    most = std::max(most, largest[task.root]);
  }
  const bool takes_tiles = std::ranges::any_of(tasks, &Task::takes_tiles);
  const uint32_t limit = takes_tiles ? free_limit(machine, most) : 2 * overlap_budget(machine);
  for (Task& task : tasks) {
    auto& [previous, extents] = latest[task.core * machine.streams + task.stream];
    if (graph[task.root].shape.is_tall()) task.shared_scratch = task.scratch_bytes;
    std::optional<Extent> extent;
    if (previous == nullptr) {
      // A stream's first task hoists nothing: it follows the previous step's last, whose extent is unknown.
      extent = Extent{.low = static_cast<uint32_t>(task.arena_bytes)};
    } else if (follows_closely(graph, task, *previous)) {
      const uint32_t buffers = takes_tiles ? 2 : std::max(buffers_for(largest[task.root], machine), 2U);
      extents.resize(std::min<size_t>(extents.size(), buffers - 1));
      std::vector<uint32_t> starts{task.shared_scratch};
      for (uint32_t i = 1; !takes_tiles && i < buffers; ++i) starts.push_back(i * largest[task.root]);
      starts.push_back(std::max(extents.front().low, extents.front().end));
      // Few rows leave spare bytes to the ring of tiles. With many, only whole slots count.
      extent = plan_whole(task, extents, starts, task.shared_scratch != 0 || !takes_tiles ? limit : most);
    }
    if (!extent) extent = plan(graph, task, extents.front(), limit);
    if (!task.is_all_hoisted) extents.clear();
    extents.push_front(*extent);
    previous = &task;
    if (!task.hoisted.empty() || task.shared_scratch != 0) lower(graph, homes, machine, task);
  }
}

}  // namespace headrace::compiler
