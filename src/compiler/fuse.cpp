#include "compiler/fuse.h"

#include <algorithm>

#include "compiler/lower.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

/// Every consumer repeats a fused chain, so a long one is cheaper cut.
constexpr uint32_t kMaxFusedOperators = 12;

struct Uses {
  uint32_t count = 0;
  bool pointwise = true;  // all of them are
  bool global = false;    // some use, or the graph's caller, needs it in global memory
};

PerNode<Uses> find_uses(const Graph& graph, const Machine& machine) {
  PerNode<Uses> uses(graph);
  for (auto number = static_cast<uint32_t>(graph.nodes().size()); number-- > 0;) {
    const Node& node = graph[Value{number}];
    Uses& own = uses[Value{number}];
    own.global |= !node.sinks.empty() || (node.op && node.op->updates());
    if (own.count == 0 && !own.global) continue;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Reach reach = node.op->reach(i);
      Uses& use = uses[node.inputs[i]];
      use.count += 1;
      use.pointwise &= reach == Reach::kPointwise;
      use.global |= reach == Reach::kTiles ||
                    (reach == Reach::kRows &&
                     comes_as_tiles(graph[node.inputs[i]].shape, node.op->grain().rows, machine));
    }
  }
  return uses;
}

class Fuser {
 public:
  Fuser(const Graph& graph, const Machine& machine)
      : graph_(graph), machine_(machine), homes_(graph), fused_operators_(graph) {}

  Homes run() {
    const PerNode<Uses> uses = find_uses(graph_, machine_);
    const auto nodes = static_cast<uint32_t>(graph_.nodes().size());
    for (uint32_t number = 0; number < nodes; ++number) choose_home(Value{number}, uses[Value{number}]);
    for (uint32_t number = nodes; number-- > 0;) {
      if (homes_[Value{number}] == Home::kGlobal) make_fit(Value{number});
    }
    return homes_;
  }

 private:
  void choose_home(Value value, const Uses& uses) {
    const Node& node = graph_[value];
    if (!node.op) {
      homes_[value] = Home::kSource;
    } else if (uses.global) {
      homes_[value] = Home::kGlobal;
    } else if (uses.count > 0) {
      uint32_t operators = 1;
      for (const Value input : node.inputs) operators += fused_operators_[input];
      const bool computed_once = uses.count == 1 && uses.pointwise;
      const bool local =
          operators < kMaxFusedOperators && (computed_once || !fused_grain(graph_, homes_, value).heavy);
      homes_[value] = local ? Home::kArena : Home::kGlobal;
      fused_operators_[value] = local ? operators : 0;
    }
  }

  bool least_piece_fits(Value root) const {
    const Shape& shape = graph_[root].shape;
    const Grain grain = fused_grain(graph_, homes_, root);
    const uint32_t rows = std::min(grain.rows, shape.rows);
    Task task{.root = root, .region = {shape.rows - rows, rows, 0, std::min(grain.cols, shape.cols)}};
    lower(graph_, homes_, machine_, task);
    return fits(task, machine_);
  }

  /// Turns the root's fused inputs into roots, which come earlier and so are still to be fitted.
  void make_fit(Value root) {
    const Node& node = graph_[root];
    for (const Value input : node.inputs) {
      if (least_piece_fits(root)) return;
      if (homes_[input] == Home::kArena) homes_[input] = Home::kGlobal;
    }
    require(least_piece_fits(root),
            "`{}` ({}, {} columns) needs more than the {} bytes of arena that a core has", node.name,
            node.op->name(), node.shape.cols, arena_budget(machine_));
  }

  const Graph& graph_;
  const Machine& machine_;
  Homes homes_;
  PerNode<uint32_t> fused_operators_;
};

}  // namespace

Homes fuse(const Graph& graph, const Machine& machine) { return Fuser(graph, machine).run(); }

}  // namespace headrace::compiler
