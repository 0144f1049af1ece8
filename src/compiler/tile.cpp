#include "compiler/tile.h"

#include <algorithm>
#include <span>

#include "compiler/lower.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

/// A root as bands of rows, each cut into the same number of strips.
struct Share {
  Value root{};
  Grain grain;
  uint32_t bands = 0;
  uint32_t grains = 0;  // across a band
  uint32_t strips = 1;

  uint32_t strip_grains() const { return ceil_div(grains, strips); }
  uint64_t strip_bytes() const { return strip_grains() * grain.bytes; }
};

std::vector<std::vector<Share>> find_stages(const Graph& graph, const Homes& homes) {
  PerNode<uint32_t> ready(graph);  // the first stage that may use a node
  std::vector<std::vector<Share>> stages;
  for (uint32_t number = 0; number < graph.nodes().size(); ++number) {
    const Value value{number};
    const Node& node = graph[value];
    for (const Value input : node.inputs) ready[value] = std::max(ready[value], ready[input]);
    if (homes[value].where != Where::kGlobal) continue;
    const uint32_t stage = ready[value]++;
    if (stage == stages.size()) stages.emplace_back();
    const Grain grain = fused_grain(graph, homes, value);
    stages[stage].push_back({.root = value,
                             .grain = grain,
                             .bands = ceil_div(node.shape.rows, grain.rows),
                             .grains = ceil_div(node.shape.cols, grain.cols)});
  }
  return stages;
}

void choose_strips(std::span<Share> stage, uint32_t workers) {
  uint32_t busy = 0;
  for (const Share& share : stage) busy += share.bands;

  // With few workers to a band the shares would be too coarse, so each root takes all of them in turn.
  if (4 * busy > workers) {
    for (Share& share : stage) share.strips = std::min(share.grains, ceil_div(workers, share.bands));
    return;
  }
  while (true) {
    Share* slowest = nullptr;
    for (Share& share : stage) {
      if (share.strips == share.grains || busy + share.bands > workers) continue;
      if (slowest == nullptr || share.strip_bytes() > slowest->strip_bytes()) slowest = &share;
    }
    if (slowest == nullptr) return;
    slowest->strips += 1;
    busy += slowest->bands;
  }
}

/// Adds a strip as one task, or in halves if it is too wide.
void add_tasks(const Graph& graph, const Homes& homes, const Machine& machine, const Task& strip,
               std::vector<Task>& tasks) {
  Task task = strip;
  lower(graph, homes, machine, task);
  const Grain grain = fused_grain(graph, homes, strip.root);
  if (fits(task, machine) && strip.region.cols <= std::max(grain.widest, grain.cols)) {
    tasks.push_back(std::move(task));
    return;
  }
  if (strip.region.cols <= grain.cols) refuse_unfit(graph, task, machine);
  Task half = strip;
  half.region.cols = round_up(strip.region.cols / 2, grain.cols);
  add_tasks(graph, homes, machine, half, tasks);
  half.region.col += half.region.cols;
  half.region.cols = strip.region.cols - half.region.cols;
  add_tasks(graph, homes, machine, half, tasks);
}

}  // namespace

std::vector<Stage> tile(const Graph& graph, const Homes& homes, const Machine& machine) {
  std::vector<Stage> stages;
  for (std::vector<Share>& shares : find_stages(graph, homes)) {
    choose_strips(shares, machine.cores * machine.streams);
    Stage& stage = stages.emplace_back();
    uint32_t worker = 0;
    for (const Share& share : shares) {
      const Shape& shape = graph[share.root].shape;
      const uint32_t height = std::min(share.grain.rows, shape.rows);
      const uint32_t width = std::min(share.strip_grains() * share.grain.cols, shape.cols);
      Tiling& tiling = stage.emplace_back(
          Tiling{share.root, height, width, share.bands * ceil_div(shape.cols, width), worker});
      add_tasks(graph, homes, machine,
                {.root = share.root, .region = {shape.rows - height, height, 0, width}}, tiling.sample);
      worker += tiling.strips;
    }
  }
  return stages;
}

std::vector<Task> place(const Graph& graph, const Homes& homes, const Machine& machine,
                        const std::vector<Stage>& stages) {
  std::vector<Task> tasks;
  for (uint32_t stage = 0; stage < stages.size(); ++stage) {
    for (const Tiling& tiling : stages[stage]) {
      const Shape& shape = graph[tiling.root].shape;
      uint32_t worker = tiling.first_worker;
      for (uint32_t row = 0; row < shape.rows; row += tiling.height) {
        for (uint32_t col = 0; col < shape.cols; col += tiling.width, ++worker) {
          const Task strip{.root = tiling.root,
                           .region = {row, std::min(tiling.height, shape.rows - row), col,
                                      std::min(tiling.width, shape.cols - col)},
                           .stage = stage,
                           .core = worker % machine.cores,
                           .stream = worker / machine.cores % machine.streams};
          add_tasks(graph, homes, machine, strip, tasks);
        }
      }
    }
  }
  return tasks;
}

}  // namespace headrace::compiler
