#include "compiler/place.h"

#include <algorithm>
#include <span>

#include "compiler/needs.h"
#include "isa/address.h"

namespace headrace::compiler {
namespace {

std::vector<Region> strips_of(const Tiling& tiling, const Shape& shape, bool from_below) {
  // A cluster takes neighbouring tasks, which should share their larger operand.
  const bool shares_x = tiling.grain.gives_tiles() && tiling.height > kPanelRows;
  const uint32_t together = (shares_x ? kMaxCluster : 1) * tiling.width;
  std::vector<Region> strips;
  for (uint64_t top = 0; top < tiling.bands; top += tiling.column) {
    for (uint32_t left = 0; left < shape.cols; left += together) {
      for (uint64_t band = top; band < std::min<uint64_t>(top + tiling.column, tiling.bands); ++band) {
        for (uint32_t col = left; col < std::min(left + together, shape.cols); col += tiling.width)
          strips.push_back(tiling.strip_at(shape, from_below ? tiling.bands - 1 - band : band, col));
      }
    }
  }
  return strips;
}

/// A task's work, in tiles.
uint64_t work_of(const Task& task) {
  constexpr uint64_t kToBeginAndEnd = 8;
  uint64_t work = kToBeginAndEnd;
  for (const MemoryUop& load : task.body) {
    if (walks_tiles(load.uop.opcode)) work += TileWalk(load.uop.memory, load.tile).count();
  }
  return work;
}

/// The range of tasks that belong to one tensor-core root.
struct RootTasks {
  const Tiling* tiling = nullptr;
  size_t first = 0, count = 0;
};

/// Assigns each root's tasks to at most `cores` cores, and returns the most work that any core gets.
uint64_t balance(std::span<const RootTasks> roots, const Machine& machine, uint32_t cores,
                 std::vector<Task>& tasks) {
  std::vector<uint64_t> loads(machine.cores);
  for (const auto& [tiling, first, count] : roots) {
    const uint32_t least = tiling->least_worker, end = least + std::min(tiling->workers, cores);
    const uint32_t group = least % machine.cluster == 0 && end % machine.cluster == 0 ? machine.cluster : 1;
    for (size_t done = 0; done < count; done += group) {
      uint32_t idlest = least;
      for (uint32_t core = least; core < end; core += group) {
        if (loads[core] < loads[idlest]) idlest = core;
      }
      for (Task& task : std::span(tasks).subspan(first + done, std::min<size_t>(group, count - done))) {
        task.core = idlest++;
        loads[task.core] += work_of(task);
      }
    }
  }
  return std::ranges::max(loads);
}

/// Prefers the fewest cores that are as fast: equally loaded cores stay in step, and share their tiles in L2.
void balance(std::span<const RootTasks> roots, const Machine& machine, std::vector<Task>& tasks) {
  size_t count = 0;
  for (const RootTasks& root : roots) count += root.count;
  const auto rounds = ceil_div<size_t>(count, machine.cores);
  const auto fewest = round_up<uint32_t>(ceil_div(count, rounds), machine.cluster);
  const uint64_t on_all = balance(roots, machine, machine.cores, tasks);
  if (balance(roots, machine, fewest, tasks) > on_all) balance(roots, machine, machine.cores, tasks);
}

/// The strips that are not idle come last, and their number is unknown. They are counted from the first
/// worker in one stage and from the last in the next, so that the workers with one more are not the same in
/// both.
uint32_t worker_of(const Tiling& tiling, uint32_t strip, uint32_t stage) {
  if (!tiling.grain.may_idle) return tiling.worker_of(strip);
  const uint32_t rank = (tiling.strips - 1 - strip) % tiling.workers;
  return tiling.worker_of(stage % 2 == 0 ? rank : tiling.workers - 1 - rank);
}

}  // namespace

std::vector<Task> place(const Candidate& candidate) {
  const auto& [machine, plan, graph, homes, stages, cost] = candidate;
  std::vector<Task> tasks;
  for (uint32_t stage = 0; stage < stages.size(); ++stage) {
    std::vector<RootTasks> roots;
    for (const Tiling& tiling : stages[stage]) {
      const size_t first = tasks.size();
      uint32_t number = 0;
      // In a wave all roots take their rows in the same order, so the band stored first is needed first.
      // Idle tasks come first, since the next task's weights can arrive while they begin and end.
      const bool from_below =
          tiling.grain.gives_tiles() || tiling.grain.may_idle || plan.sharing().goes_by_waves();
      for (const Region& region : strips_of(tiling, computed_shape(graph[tiling.root]), from_below)) {
        const uint32_t worker = worker_of(tiling, number++, stage);
        add_tasks(graph, homes, machine,
                  {.root = tiling.root,
                   .region = region,
                   .stage = stage,
                   .core = worker % machine.cores,
                   .stream = tiling.stream + worker / machine.cores},
                  tasks);
      }
      if (tiling.grain.gives_tiles()) roots.push_back({&tiling, first, tasks.size() - first});
    }
    if (!roots.empty()) balance(roots, machine, tasks);
  }
  for (Task& task : tasks) task.needs = needs_of(graph, task, plan.options());
  return tasks;
}

}  // namespace headrace::compiler
