#include "models/blocks.h"

#include <algorithm>
#include <utility>

#include "graph/op.h"
#include "isa/require.h"
#include "ops/attention/op.h"
#include "ops/attention_rows/op.h"
#include "ops/deal/op.h"
#include "ops/elementwise/op.h"
#include "ops/experts/op.h"
#include "ops/gather/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"
#include "ops/merge/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"

namespace headrace::llm {
namespace {

using enum DType;

Value rotated(StepBuilder& step, const Linear& projection, Param norm, Value x) {
  x = step.linear(projection, x, kF32);
  if (norm.weight != nullptr) x = step.rms_norm(norm, x, kF32);
  return step.graph.named(projection.name, ops::rope(step.graph, x, step.cache.positions, step.frequencies,
                                                     kBf16, ops::Pairs::kAdjacent));
}

Value attend(StepBuilder& step, Value q, Value k, Value v) {
  Graph& g = step.graph;
  const uint32_t head_dim = step.config.head_dim, window = step.config.windows[step.layer_index];
  const uint32_t new_tokens = step.shape.new_tokens;
  if (new_tokens > ops::kAttentionMaxFresh)
    return ops::attention_rows(g, q, k, v, step.cache, head_dim, window);
  if (!step.kv_splits || window != 0)
    return ops::attention(g, q, k, v, step.cache, {head_dim, window, new_tokens});
  const Value splits =
      g.named("attended_parts", ops::attention_part(g, q, k, v, step.cache, *step.kv_splits, head_dim));
  return ops::merge(g, splits, step.kv_splits->owners, step.shape.rows(), head_dim);
}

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

/// Runs the experts as one wide MLP over all rows. A few rows read only the experts that they choose. Up to
/// 128 rows choose nearly all of them, and the tensor cores take no longer for 128 rows than for one.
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

/// Dispatches the tokens to their experts, so that each expert multiplies only its own.
Value as_grouped_matmuls(StepBuilder& step, const MixtureOfExperts& block, Value x, Value logits) {
  Graph& g = step.graph;
  const Experts& experts = step.config.experts;
  const ops::Routing routing{experts.top, experts.normalises};
  const Value weights = g.named("expert_weights", ops::choose(g, logits, routing, kF32));
  const Value chosen = g.named("chosen", ops::choose(g, logits, routing, kI32));
  const auto list = [&](const std::string& name, ops::DealList which) {
    return g.named(name, ops::deal(g, chosen, experts.count, which));
  };
  Picker picked(step, block.gate, [&] { return list("slot_experts", ops::DealList::kExperts); });
  const Value dispatched = g.named("dealt", ops::gather(g, x, list("dealt_tokens", ops::DealList::kTokens)));
  const Value gate = picked(block.gate), up = picked(block.up);
  const Value hidden = g.named("expert_hidden", ops::grouped_matmul(g, dispatched, gate, up, kBf16));
  const Value down =
      g.named("down_experts_product", ops::grouped_matmul(g, hidden, picked(block.down), {}, kBf16));
  const Value returned = g.named("returned", ops::gather(g, down, list("dealt_rows", ops::DealList::kRows)));
  return g.named("combined", ops::combine(g, returned, weights, kF32));
}

}  // namespace

TensorId StepBuilder::tensor(const std::string& name, const Layout& layout) {
  return tensors.contains(name) ? tensors[name] : tensors[name] = graph.tensor(name, layout);
}

Value StepBuilder::input(const std::string& name, const Layout& layout) {
  return inputs.contains(name) ? inputs[name] : inputs[name] = graph.input(name, layout);
}

Value StepBuilder::read(Param param) {
  const auto [own, plane] = param.weight->place_of(param.plane);
  return graph.plane(tensor(own.name, own.layout), plane);
}

Value StepBuilder::linear(const Linear& layer, Value x, DType result) {
  const bool is_hooked = hook != nullptr && hook->changes(*layer.matrix.weight);
  const bool has_bias = layer.bias.weight != nullptr;
  Value y = graph.named(layer.name + "_product",
                        ops::matvec(graph, x, read(layer.matrix), is_hooked || has_bias ? kF32 : result));
  if (is_hooked) y = hook->apply(*this, layer, x, y, has_bias ? kF32 : result);
  return has_bias ? graph.named(layer.name + "_biased", ops::add(graph, y, read(layer.bias), result)) : y;
}

Value StepBuilder::rms_norm(Param weight, Value x, DType result) {
  return graph.named(weight.weight->name + "ed",
                     ops::rms_norm(graph, x, read(weight), config.norm_eps, result));
}

void Attention::interleave_heads(uint32_t head_dim) const {
  for (const Param param : {q.matrix, q.bias, q_norm, k.matrix, k.bias, k_norm}) {
    if (param.weight != nullptr) param.weight->rope_head_dim = head_dim;
  }
}

std::array<Value, 3> Attention::project(StepBuilder& step, Value x) const {
  return {rotated(step, q, q_norm, x), rotated(step, k, k_norm, x),
          step.graph.named(v.name, step.linear(v, x, kBf16))};
}

Value Attention::operator()(StepBuilder& step, Value x) const {
  ensure(q.matrix.weight->rope_head_dim != 0, "the family has called interleave_heads");
  const auto [queries, keys, values] = project(step, x);
  step.cache.data = step.graph.plane(step.cache_tensor, step.layer_index);
  const Value attended = step.graph.named("attended", attend(step, queries, keys, values));
  ops::append(step.graph, keys, values, step.cache, step.config.head_dim);
  return step.linear(o, attended, kF32);
}

Value GatedMlp::operator()(StepBuilder& step, Value x) const {
  const Value gates = step.linear(gate, x, kF32), ups = step.linear(up, x, kF32);
  return step.linear(down, step.graph.named("hidden", ops::swiglu(step.graph, gates, ups, kBf16)), kF32);
}

Value MixtureOfExperts::operator()(StepBuilder& step, Value x) const {
  const Value logits = step.graph.named("router_logits", ops::matvec(step.graph, x, step.read(router), kF32));
  const bool dispatches = step.shape.rows() > kPanelRows && can_dispatch(step.config.experts);
  return dispatches ? as_grouped_matmuls(step, *this, x, logits) : as_wide_mlp(step, *this, x, logits);
}

Value PreNormLayer::operator()(StepBuilder& step, Value x) const {
  Graph& g = step.graph;
  x = g.named("mid", ops::add(g, x, attention(step, step.rms_norm(attention_norm, x, kBf16)), kBf16));
  return g.named("residual", ops::add(g, x, mlp(step, step.rms_norm(mlp_norm, x, kBf16)), kBf16));
}

bool can_dispatch(const Experts& experts) {
  return experts.intermediate % kPanelRows == 0 && experts.top <= ops::kChooseMaxTop &&
         ops::deal_slots(kMaxChunkRows, experts.top, experts.count) * kPanelRows <= UINT16_MAX;
}

}  // namespace headrace::llm
