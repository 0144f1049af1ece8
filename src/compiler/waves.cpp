#include "compiler/waves.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "compiler/needs.h"

namespace headrace::compiler {
namespace {

/// A way to tile a matmul, or several matmuls of one wave.
struct TileOption {
  std::string label;
  uint32_t tasks = 0;
  double work_ns = 0;

  double time_on(uint32_t cores) const { return ceil_div(tasks, cores) * work_ns / tasks; }
};

NodeKey matmul_of(const Node& root) {
  return {root.absorbed.empty() ? root.name : root.absorbed, root.shape.cols};
}

/// For each width of a task, the label that each matmul on the tensor cores has for it.
std::map<uint32_t, std::map<NodeKey, std::string>> labels_of(const Graph& original,
                                                             const Candidate& candidate) {
  std::map<NodeKey, const Node*> nodes;
  for (const Node& node : original.nodes()) nodes.try_emplace(node_key(node), &node);
  std::map<uint32_t, std::map<NodeKey, std::string>> labels;
  for (const Tiling& tiling : std::views::join(candidate.stages)) {
    const auto matmul = nodes.find(matmul_of(candidate.graph[tiling.root]));
    if (!tiling.grain.gives_tiles() || matmul == nodes.end()) continue;
    for (const Decomposition& offer : matmul->second->op->decompositions()) {
      if (offer.is_wide && offer.traits.rows == kPanelRows && offer.traits.parts == 1 &&
          can_run(candidate.machine, offer))
        labels[offer.traits.cols].try_emplace(matmul->first, offer.label);
    }
  }
  return labels;
}

using Wave = std::map<NodeKey, std::vector<TileOption>>;

std::map<uint32_t, Wave> waves_of(const Graph& original, const Candidate& candidate) {
  std::map<uint32_t, Wave> waves;
  for (const auto& [cols, labels] : labels_of(original, candidate)) {
    Plan plan = candidate.plan;
    for (const auto& [key, label] : labels) plan.edit(key).decomposition = label;
    const Candidate tried(original, candidate.machine, plan);
    for (uint32_t number = 0; number < tried.stages.size(); ++number) {
      for (const Tiling& tiling : tried.stages[number]) {
        const auto label = labels.find(matmul_of(tried.graph[tiling.root]));
        if (label == labels.end()) continue;
        const double task_ns = nanoseconds(needs_of(tried.graph, tiling.sample.front(), plan.options()),
                                           candidate.machine, plan.options().costs);
        waves[number][label->first].push_back({label->second, tiling.strips, tiling.strips * task_ns});
      }
    }
  }
  return waves;
}

}  // namespace

Plan tiled_by_waves(const Graph& original, const Candidate& candidate) {
  const uint32_t cores = candidate.machine.cores;
  const auto fastest = [&](const auto& choices) {
    return std::ranges::min(choices, {}, [&](const TileOption& tiles) { return tiles.time_on(cores); });
  };
  const auto most_efficient = [](const auto& choices) {
    return std::ranges::min(choices, {}, &TileOption::work_ns);
  };

  Plan plan = candidate.plan;
  for (const auto& [number, wave] : waves_of(original, candidate)) {
    const auto all_by = [&, &matmuls = wave](const auto& choose) {
      TileOption all;
      for (const auto& [key, choices] : matmuls) {
        all.tasks += choose(choices).tasks;
        all.work_ns += choose(choices).work_ns;
      }
      return all;
    };
    const TileOption fast = all_by(fastest);
    const bool prefers_efficient =
        fast.tasks > cores && all_by(most_efficient).time_on(cores) < fast.time_on(cores);
    for (const auto& [key, choices] : wave)
      plan.edit(key).decomposition = (prefers_efficient ? most_efficient(choices) : fastest(choices)).label;
  }
  return plan;
}

}  // namespace headrace::compiler
