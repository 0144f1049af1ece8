#include "models/experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/op.h"
#include "ops/deal/op.h"
#include "ops/elementwise/op.h"
#include "ops/experts/op.h"
#include "ops/gather/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"
#include "ops/skinny/op.h"

namespace headrace::llm {
namespace {

using enum DType;

/// So few rows seldom share an expert, and are quicker without the stages that dispatch them.
constexpr uint32_t kMostUndealt = 4;

/// Selects the matrices of the experts that an index lists. An index serves only planes of one number. A
/// layer's projections differ in that once an earlier plane of one has had another encoding, and then each
/// number gets a copy of the index.
class Picker {
 public:
  Picker(StepBuilder& step, Param first, std::function<Value()> make_index)
      : step_(step), make_index_(std::move(make_index)) {
    index_for(first);
  }

  Value operator()(Param experts) {
    const Weight& weight = *experts.weight;
    const Value index = index_for(experts);
    return step_.graph.named(weight.name + "_picked",
                             ops::pick(step_.graph, step_.read(experts), index,
                                       {step_.config.experts.intermediate, weight.side_by_side}));
  }

 private:
  Value index_for(Param experts) {
    const uint32_t number = experts.weight->place_of(experts.plane).second;
    if (!indices_.contains(number)) indices_[number] = make_index_();
    return indices_[number];
  }

  StepBuilder& step_;
  std::function<Value()> make_index_;
  std::map<uint32_t, Value> indices_;
};

/// Runs the experts as one wide MLP over all rows. A few rows read only the experts that they choose.
Value as_wide_mlp(StepBuilder& step, const MixtureOfExperts& block, Value x, Value logits) {
  Graph& g = step.graph;
  const Experts& experts = step.config.experts;
  const bool picks = step.shape.rows() <= ops::kMatvecMaxRows;
  const ops::Routing routing{
      experts.top, experts.normalises,
      picks ? std::min(experts.count, step.shape.rows() * experts.top) : experts.count};
  const Value weights = g.named("expert_weights", ops::route(g, logits, routing, kF32));
  std::optional<Picker> picked;
  if (picks)
    picked.emplace(step, block.gate, [&] { return g.named("chosen", ops::route(g, logits, routing, kI32)); });
  const auto project = [&](Param projection, Value input) {
    const Value matrix = picked ? (*picked)(projection) : step.read(projection);
    return g.named(projection.weight->name + "_product", ops::matvec(g, input, matrix, kF32));
  };
  const Value gate = project(block.gate, x), up = project(block.up, x);
  const Value hidden = g.named("expert_hidden", ops::swiglu(g, gate, up, picks ? kF32 : kBf16));
  return project(block.down, g.named("weighed", ops::weigh(g, hidden, weights, kBf16)));
}

/// The rows of an expert slot: enough for nearly any expert's tokens, if they choose at random. One that has
/// more takes further slots, and its weights are read for each.
uint32_t slot_rows(const Experts& experts, uint32_t tokens) {
  const double mean = static_cast<double>(tokens) * experts.top / experts.count;
  const auto most = static_cast<uint32_t>(std::ceil(mean + 2.5 * std::sqrt(mean)));
  const uint32_t rows = round_up(std::min(most, tokens), kAtomRows);
  return rows <= ops::kSkinnyMaxRows ? rows : kPanelRows;
}

/// Dispatches the tokens to their experts, so that each expert multiplies only its own.
Value as_grouped_matmuls(StepBuilder& step, const MixtureOfExperts& block, Value x, Value logits) {
  Graph& g = step.graph;
  const Experts& experts = step.config.experts;
  const ops::Routing routing{experts.top, experts.normalises};
  const Value weights = g.named("expert_weights", ops::choose(g, logits, routing, kF32));
  const Value chosen = g.named("chosen", ops::choose(g, logits, routing, kI32));
  const uint32_t group = slot_rows(experts, step.shape.rows());
  const auto list = [&](const std::string& name, ops::DealList which) {
    return g.named(name, ops::deal(g, chosen, experts.count, which, group));
  };
  Picker picked(step, block.gate, [&] { return list("slot_experts", ops::DealList::kExperts); });
  const Value dispatched = g.named("dealt", ops::gather(g, x, list("dealt_tokens", ops::DealList::kTokens)));
  const Value gate = picked(block.gate), up = picked(block.up);
  const Value hidden = g.named("expert_hidden", ops::grouped_matmul(g, dispatched, gate, up, kBf16, group));
  const Value down =
      g.named("down_experts_product", ops::grouped_matmul(g, hidden, picked(block.down), {}, kBf16, group));
  const Value returned = g.named("returned", ops::gather(g, down, list("dealt_rows", ops::DealList::kRows)));
  return g.named("combined", ops::combine(g, returned, weights, kF32));
}

}  // namespace

Value MixtureOfExperts::operator()(StepBuilder& step, Value x) const {
  const Value logits = step.graph.named("router_logits", ops::matvec(step.graph, x, step.read(router), kF32));
  const bool dispatches =
      step.shape.rows() > kMostUndealt && step.shape.rows() <= most_dispatched_rows(step.config);
  return dispatches ? as_grouped_matmuls(step, *this, x, logits) : as_wide_mlp(step, *this, x, logits);
}

uint32_t most_dispatched_rows(const Config& config) {
  const Experts& experts = config.experts;
  if (config.hidden % kAtomCols != 0 || experts.intermediate % kPanelRows != 0 ||
      experts.top > ops::kChooseMaxTop)
    return 0;
  uint32_t rows = ops::kDealMaxTokens;  // a load names its row of an index in 16 bits
  while (ops::deal_slots(rows, experts.top, experts.count, kPanelRows) * kPanelRows > UINT16_MAX) rows /= 2;
  return rows;
}

}  // namespace headrace::llm
