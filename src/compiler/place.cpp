#include "compiler/place.h"

#include <algorithm>
#include <span>

#include "isa/address.h"

namespace headrace::compiler {
namespace {

std::vector<Region> strips_of(const Tiling& tiling, const Shape& shape) {
  std::vector<Region> strips;
  for (uint64_t top = 0; top < tiling.bands; top += tiling.column) {
    for (uint32_t col = 0; col < shape.cols; col += tiling.width) {
      for (uint64_t band = top; band < std::min<uint64_t>(top + tiling.column, tiling.bands); ++band)
        strips.push_back(
            tiling.strip_at(shape, tiling.grain.gives_tiles() ? tiling.bands - 1 - band : band, col));
    }
  }
  return strips;
}

/// In tiles.
uint64_t work_of(const Task& task) {
  constexpr uint64_t kToBeginAndEnd = 8;
  uint64_t work = kToBeginAndEnd;
  for (const MemoryUop& load : task.body) {
    if (walks_tiles(load.uop.opcode)) work += TileWalk(load.uop.memory, load.tile).count();
  }
  return work;
}

/// `loads` has the work of each core.
void balance(const Tiling& tiling, uint32_t cluster, std::span<Task> tasks, std::vector<uint64_t>& loads) {
  const uint32_t team = tiling.least_worker % cluster == 0 && tiling.workers % cluster == 0 ? cluster : 1;
  for (size_t done = 0; done < tasks.size(); done += team) {
    uint32_t idlest = tiling.least_worker;
    for (uint32_t core = idlest; core < tiling.least_worker + tiling.workers; core += team) {
      if (loads[core] < loads[idlest]) idlest = core;
    }
    for (Task& task : tasks.subspan(done, std::min<size_t>(team, tasks.size() - done))) {
      task.core = idlest++;
      loads[task.core] += work_of(task);
    }
  }
}

}  // namespace

std::vector<Task> place(const Graph& graph, const Homes& homes, const Machine& machine,
                        const std::vector<Stage>& stages) {
  std::vector<Task> tasks;
  for (uint32_t stage = 0; stage < stages.size(); ++stage) {
    std::vector<uint64_t> loads(machine.cores);
    for (const Tiling& tiling : stages[stage]) {
      const size_t first = tasks.size();
      uint32_t number = 0;
      for (const Region& region : strips_of(tiling, graph[tiling.root].shape)) {
        const uint32_t worker = tiling.worker_of(number++);
        add_tasks(graph, homes, machine,
                  {.root = tiling.root,
                   .region = region,
                   .stage = stage,
                   .core = worker % machine.cores,
                   .stream = worker / machine.cores},
                  tasks);
      }
      if (tiling.grain.gives_tiles())
        balance(tiling, machine.cluster, std::span(tasks).subspan(first), loads);
    }
  }
  return tasks;
}

}  // namespace headrace::compiler
