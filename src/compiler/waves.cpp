#include "compiler/waves.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "compiler/needs.h"

namespace headrace::compiler {
namespace {

/// A way to tile a product, or several products of one wave.
struct Tiles {
  std::string label;
  uint32_t tasks = 0;
  double work_ns = 0;

  double time_on(uint32_t cores) const { return ceil_div(tasks, cores) * work_ns / tasks; }
};

Family product_of(const Node& root) {
  return {root.absorbed.empty() ? root.name : root.absorbed, root.shape.cols};
}

/// For each width of a task, the label that each product on the tensor cores has for it.
std::map<uint32_t, std::map<Family, std::string>> labels_of(const Graph& original, const Draft& draft) {
  std::map<Family, const Node*> nodes;
  for (const Node& node : original.nodes()) nodes.try_emplace(family_of(node), &node);
  std::map<uint32_t, std::map<Family, std::string>> labels;
  for (const Tiling& tiling : std::views::join(draft.stages)) {
    const auto product = nodes.find(product_of(draft.graph[tiling.root]));
    if (!tiling.grain.gives_tiles() || product == nodes.end()) continue;
    for (const Decomposition& offer : product->second->op->decompositions(product->second->shape)) {
      if (offer.is_wide && offer.traits.parts == 1 && can_run(draft.machine, offer))
        labels[offer.traits.cols].try_emplace(product->first, offer.label);
    }
  }
  return labels;
}

using Wave = std::map<Family, std::vector<Tiles>>;

std::map<uint32_t, Wave> waves_of(const Graph& original, const Draft& draft) {
  std::map<uint32_t, Wave> waves;
  for (const auto& [cols, labels] : labels_of(original, draft)) {
    Plan plan = draft.plan;
    for (const auto& [family, label] : labels) plan.edit(family).decomposition = label;
    const Draft tried(original, draft.machine, plan);
    for (uint32_t number = 0; number < tried.stages.size(); ++number) {
      for (const Tiling& tiling : tried.stages[number]) {
        const auto label = labels.find(product_of(tried.graph[tiling.root]));
        if (label == labels.end()) continue;
        const double task_ns = nanoseconds(needs_of(tried.graph, tiling.sample.front(), plan.options()),
                                           draft.machine, plan.options().costs);
        waves[number][label->first].push_back({label->second, tiling.strips, tiling.strips * task_ns});
      }
    }
  }
  return waves;
}

}  // namespace

Plan tiled_by_waves(const Graph& original, const Draft& draft) {
  const uint32_t cores = draft.machine.cores;
  const auto fastest = [&](const auto& ways) {
    return std::ranges::min(ways, {}, [&](const Tiles& tiles) { return tiles.time_on(cores); });
  };
  const auto most_efficient = [](const auto& ways) { return std::ranges::min(ways, {}, &Tiles::work_ns); };

  Plan plan = draft.plan;
  for (const auto& [number, wave] : waves_of(original, draft)) {
    const auto all_by = [&, &products = wave](const auto& choose) {
      Tiles all;
      for (const auto& [family, ways] : products) {
        all.tasks += choose(ways).tasks;
        all.work_ns += choose(ways).work_ns;
      }
      return all;
    };
    const Tiles fast = all_by(fastest);
    const bool is_thrifty = fast.tasks > cores && all_by(most_efficient).time_on(cores) < fast.time_on(cores);
    for (const auto& [family, ways] : wave)
      plan.edit(family).decomposition = (is_thrifty ? most_efficient(ways) : fastest(ways)).label;
  }
  return plan;
}

}  // namespace headrace::compiler
