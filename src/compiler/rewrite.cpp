#include "compiler/rewrite.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "compiler/task.h"
#include "graph/op.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

bool meets(const Traits& offered, const Traits& constraint) {
  return std::ranges::all_of(
      std::array{&Traits::rows, &Traits::cols, &Traits::parts, &Traits::depth},
      [&](auto trait) { return constraint.*trait == 0 || constraint.*trait == offered.*trait; });
}

[[noreturn]] void refuse_constraint(const Node& node, const std::vector<Decomposition>& offers) {
  std::set<std::string> tasks;
  std::set<uint32_t> parts, depths;
  for (const Decomposition& offer : offers) {
    if (offer.traits.cols != 0) tasks.insert(fmt::format("{}x{}", offer.traits.rows, offer.traits.cols));
    if (offer.traits.parts != 0) parts.insert(offer.traits.parts);
    if (offer.traits.depth != 0) depths.insert(offer.traits.depth);
  }
  require(!parts.empty(), "`{}` ({}) cannot be cut in such a way; only a product can, by its own name",
          node.name, node.op->name);
  refuse("`{}` cannot be cut so; it offers tasks of {}, parts along K of {}, and depths of {}", node.name,
         tasks, parts, depths);
}

class Rewriter {
 public:
  Rewriter(const Graph& graph, const Machine& machine, const Plan& plan) : machine_(machine), plan_(plan) {
    PerNode<uint32_t> uses(graph);
    for (const Node& node : graph.nodes()) {
      for (const Value input : node.inputs) uses[input] += 1;
    }
    for (const Value value : values_of(graph)) {
      if (graph[value].op) uses_.push_back(uses[value]);
    }
  }

  /// Must be called for each computed node, in order.
  Value replace(Graph& copy, Node node) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.op->carries != i) node.inputs[i] = recomputed(copy, node.inputs[i]);
    }
    const Choice choice = plan_.of(node);
    std::optional<Value> result = choice.constraint == Traits{} ? absorbed(copy, node) : std::nullopt;
    if (!result) result = decomposed(copy, node, choice);
    if (!result) result = copy.add(node.op, node.inputs, node.shape);
    result = with_input(copy, *result).value_or(*result);
    const bool may_vanish = choice.path == Path::kByRule || choice.path == Path::kArena;
    if (uses_[replaced_++] == 1 && node.sinks.empty() && may_vanish) absorbable_.insert(*result);
    return *result;
  }

 private:
  /// See Op::carries. For many rows, a stage costs less than to read them twice.
  Value recomputed(Graph& copy, Value value) {
    if (!copy[value].op || !copy[value].op->carries || copy[value].shape.is_tall()) return value;
    if (!twins_.contains(value)) {
      const Node total = copy[value];  // adding a node may move it
      twins_[value] = copy.named(total.name + "_again", copy.add(total.op, total.inputs, total.shape));
    }
    return twins_[value];
  }

  bool is_too_large(const Op& op) const { return machine_.is_split() && op.grain.both_units; }

  /// What the schedule asks of a node, without the path, which `absorbable_` already accounts for.
  Choice asked_of(const Node& node) const {
    Choice asked = plan_.pinned_for(node.name);
    asked.path = Path::kByRule;
    asked.forces_path = false;
    return asked;
  }

  std::optional<Value> absorbed(Graph& copy, const Node& node) const {
    if (!can_give_tiles(node)) return std::nullopt;
    for (const Value input : node.inputs) {
      if (!absorbable_.contains(input) || !copy[input].op->absorb) continue;
      // An input for which the schedule asks something different must remain a node of its own.
      const Choice own = asked_of(copy[input]);
      std::vector<bool> absorbable;
      for (const Value other : node.inputs) {
        const Choice asked = asked_of(copy[other]);
        absorbable.push_back(absorbable_.contains(other) && (asked == Choice{} || asked == own));
      }
      const auto result = copy[input].op->absorb(copy, node, input == node.inputs[0] ? 0 : 1, absorbable);
      if (!result || is_too_large(*copy[*result].op)) continue;
      const uint32_t cols = copy[*result].op->grain.cols;
      require(own.constraint.cols == 0 || own.constraint.cols == cols,
              "`{0}` has tiles of {1} columns while it takes in `{2}`; `store {0}` keeps the two apart",
              copy[input].name, cols, node.name);
      return result;
    }
    return std::nullopt;
  }

  std::optional<Value> with_input(Graph& copy, Value value) const {
    if (!copy[value].op->absorb_input) return std::nullopt;
    const Node node = copy[value];
    const Node& input = copy[node.inputs[0]];
    if (!input.op || plan_.pinned_for(input.name) != Choice{}) return std::nullopt;
    return node.op->absorb_input(copy, node);
  }

  std::optional<Value> decomposed(Graph& copy, const Node& node, const Choice& choice) const {
    const bool is_open = choice.decomposition.empty(), has_constraint = choice.constraint != Traits{};
    if (is_open && !has_constraint && !node.op->prefers_decomposition && !is_too_large(*node.op))
      return std::nullopt;
    std::vector<Decomposition> offers = node.op->decompositions();
    std::erase_if(offers, [&](const Decomposition& offer) {
      const bool is_unasked = offer.is_skinny && is_open && (has_constraint || !plan_.starts_skinny());
      // Two panels of x are too much for a core to load, unless a cluster shares them.
      const bool is_too_tall = offer.traits.rows > kPanelRows && machine_.cluster < kMaxCluster;
      return !can_run(machine_, offer) || (offer.is_wide && (is_too_tall || !can_give_tiles(node))) ||
             is_unasked;
    });
    const auto offer = std::ranges::find_if(offers, [&](const Decomposition& offered) {
      return meets(offered.traits, choice.constraint) &&
             (is_open ? has_constraint || offered.is_wide || offered.is_skinny
                      : offered.label == choice.decomposition);
    });
    if (offer != offers.end()) return offer->build(copy, node);
    if (has_constraint) refuse_constraint(node, offers);
    return std::nullopt;
  }

  const Machine& machine_;
  const Plan& plan_;
  std::vector<uint32_t> uses_;  // of each computed node
  size_t replaced_ = 0;
  std::map<Value, Value> twins_;
  std::set<Value> absorbable_;  // nodes of the copy that have one use, and need not be stored
};

}  // namespace

Graph rewrite(const Graph& graph, const Machine& machine, const Plan& plan) {
  Rewriter rewriter(graph, machine, plan);
  return graph.rebuilt([&](Graph& copy, const Node& node) { return rewriter.replace(copy, node); });
}

}  // namespace headrace::compiler
