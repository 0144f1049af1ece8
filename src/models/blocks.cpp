#include "models/blocks.h"

#include <algorithm>
#include <utility>

#include "graph/op.h"
#include "isa/require.h"
#include "ops/attention/op.h"
#include "ops/attention_rows/op.h"
#include "ops/elementwise/op.h"
#include "ops/gather/op.h"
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
  if (step.mixed) {
    ops::KvCache of_singles = step.cache;
    of_singles.positions = step.mixed->lengths;
    const Value singles =
        g.named("attended_singles", ops::attention(g, q, k, v, of_singles, {head_dim, window}));
    return ops::attention_rows(g, q, k, v, step.cache, step.mixed->segments, singles, head_dim, window);
  }
  if (!step.kv_splits || window != 0) return ops::attention(g, q, k, v, step.cache, {head_dim, window});
  const Value splits =
      g.named("attended_parts", ops::attention_part(g, q, k, v, step.cache, *step.kv_splits, head_dim));
  return ops::merge(g, splits, step.kv_splits->owners, step.shape.rows(), head_dim);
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
  const bool is_gathered = mixed && mixed->first_gathered && layer_index < config.layers;
  return graph.plane(tensor(std::string(is_gathered ? kGatheredPrefix : "") + own.name, own.layout), plane);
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

Value StepBuilder::rows_still_needed(Value x) {
  // A hook's tables are for all the rows.
  const bool is_last = layer_index + 1 == config.layers && hook == nullptr;
  return mixed && is_last && shape.sequences < graph[x].shape.rows ? sampled_rows_of(x) : x;
}

Value StepBuilder::sampled_rows_of(Value x) {
  x = graph.named(graph[x].name + "_gathered", ops::gather(graph, x, mixed->sampled_rows));
  mixed->first_gathered = mixed->first_gathered.value_or(x);
  shape = {.sequences = shape.sequences};
  return x;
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
  return step.linear(o, step.rows_still_needed(attended), kF32);
}

Value GatedMlp::operator()(StepBuilder& step, Value x) const {
  const Value gates = step.linear(gate, x, kF32), ups = step.linear(up, x, kF32);
  return step.linear(down, step.graph.named("hidden", ops::swiglu(step.graph, gates, ups, kBf16)), kF32);
}

Value PreNormLayer::operator()(StepBuilder& step, Value x) const {
  Graph& g = step.graph;
  const Value attended = attention(step, step.rms_norm(attention_norm, x, kBf16));
  x = g.named("mid", ops::add(g, step.rows_still_needed(x), attended, kBf16));
  return g.named("residual", ops::add(g, x, mlp(step, step.rms_norm(mlp_norm, x, kBf16)), kBf16));
}

}  // namespace headrace::llm
