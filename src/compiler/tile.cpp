#include "compiler/tile.h"

#include <algorithm>
#include <span>

#include "compiler/lower.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

/// A root as bands of rows, each cut into the same number of strips.
struct Tiling {
  Value root{};
  Grain grain;
  uint32_t bands = 0;
  uint32_t grains = 0;  // across a band
  uint32_t strips = 1;

  uint32_t strip_grains() const { return ceil_div(grains, strips); }
  uint64_t strip_bytes() const { return strip_grains() * grain.bytes; }
};

/// The roots, grouped by the number of dependencies between cores that lie before them.
std::vector<std::vector<Tiling>> find_stages(const Graph& graph, const Homes& homes) {
  PerNode<uint32_t> ready(graph);  // the first stage that may use a node
  std::vector<std::vector<Tiling>> stages;
  for (uint32_t number = 0; number < graph.nodes().size(); ++number) {
    const Value value{number};
    const Node& node = graph[value];
    for (const Value input : node.inputs) ready[value] = std::max(ready[value], ready[input]);
    if (homes[value] != Home::kGlobal) continue;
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

void choose_strips(std::span<Tiling> stage, uint32_t workers) {
  uint32_t busy = 0;
  for (const Tiling& tiling : stage) busy += tiling.bands;

  // With few workers to a band the shares would be too coarse, so each root takes all of them in turn.
  if (4 * busy > workers) {
    for (Tiling& tiling : stage) tiling.strips = std::min(tiling.grains, ceil_div(workers, tiling.bands));
    return;
  }
  while (true) {
    Tiling* slowest = nullptr;
    for (Tiling& tiling : stage) {
      if (tiling.strips == tiling.grains || busy + tiling.bands > workers) continue;
      if (slowest == nullptr || tiling.strip_bytes() > slowest->strip_bytes()) slowest = &tiling;
    }
    if (slowest == nullptr) return;
    slowest->strips += 1;
    busy += slowest->bands;
  }
}

class Tiler {
 public:
  Tiler(const Graph& graph, const Homes& homes, const Machine& machine)
      : graph_(graph), homes_(homes), machine_(machine) {}

  std::vector<Task> run() {
    const uint32_t workers = machine_.cores * machine_.streams;
    for (std::vector<Tiling>& stage : find_stages(graph_, homes_)) {
      choose_strips(stage, workers);
      uint32_t worker = 0;
      for (const Tiling& tiling : stage) {
        const Shape& shape = graph_[tiling.root].shape;
        const uint32_t height = tiling.grain.rows, width = tiling.strip_grains() * tiling.grain.cols;
        for (uint32_t row = 0; row < shape.rows; row += height) {
          for (uint32_t col = 0; col < shape.cols; col += width) {
            const Region strip{row, std::min(height, shape.rows - row), col,
                               std::min(width, shape.cols - col)};
            add_tasks(tiling, strip, worker++ % workers);
          }
        }
      }
    }
    return std::move(tasks_);
  }

 private:
  /// Adds a strip as one task, or in halves if it is too wide for the arena.
  void add_tasks(const Tiling& tiling, const Region& strip, uint32_t worker) {
    Task task{.root = tiling.root,
              .region = strip,
              .core = worker % machine_.cores,
              .stream = worker / machine_.cores};
    lower(graph_, homes_, machine_, task);
    if (fits(task, machine_)) {
      tasks_.push_back(std::move(task));
      return;
    }
    require(strip.cols > tiling.grain.cols, "`{}` needs {} bytes of arena, and a core has {}",
            graph_[tiling.root].name, task.arena_bytes, arena_budget(machine_));
    const uint32_t left = round_up(strip.cols / 2, tiling.grain.cols);
    add_tasks(tiling, {strip.row, strip.rows, strip.col, left}, worker);
    add_tasks(tiling, {strip.row, strip.rows, strip.col + left, strip.cols - left}, worker);
  }

  const Graph& graph_;
  const Homes& homes_;
  const Machine& machine_;
  std::vector<Task> tasks_;
};

}  // namespace

std::vector<Task> tile(const Graph& graph, const Homes& homes, const Machine& machine) {
  return Tiler(graph, homes, machine).run();
}

}  // namespace headrace::compiler
