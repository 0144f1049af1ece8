#include "models/attention.h"

#include "isa/require.h"
#include "models/step.h"
#include "ops/attention/op.h"
#include "ops/attention_rows/op.h"
#include "ops/attention_span/op.h"
#include "ops/elementwise/op.h"
#include "ops/gather/op.h"
#include "ops/merge/op.h"
#include "ops/resize_heads/op.h"
#include "ops/rope/op.h"

namespace headrace::llm {
namespace {

using enum DType;

/// Values that are made of keys must keep the order of columns that the output projection expects.
bool interleaves(const Attention& block) { return block.v.matrix.weight != nullptr; }

Value normed(StepBuilder& step, Param norm, Value x, DType result) {
  return norm.weight != nullptr ? step.rms_norm(norm, x, result) : x;
}

/// With LongRoPE, each row has those of its own sequence.
Value frequencies_of(StepBuilder& step, uint32_t rope) {
  const Layout layout = frequencies_layout(step.config.ropes[rope]);
  const Value table = step.input(step.config.prefix + frequencies_name(rope), layout);
  if (layout.rows == 1) return table;
  const Value sets = step.input(tensors::kRopeSets, {.dtype = kI32, .rows = step.shape.rows()});
  return step.graph.named("row_frequencies", ops::gather(step.graph, table, sets));
}

/// What RoPE's attention factor makes of a score's turning pairs.
float gain_of(const Rope& rope) { return rope.attention_factor * rope.attention_factor; }

/// If all pairs turn, that is a part of the scores' scale, and costs nothing.
bool has_gain_in_scale(const Rope& rope) { return rope.frequencies.back() != 0; }

/// The rest of RoPE's scaling falls on the queries.
ops::RopeScaling query_scaling(const Rope& rope) {
  const float gain = has_gain_in_scale(rope) ? 1 : gain_of(rope);
  if (gain == 1 && rope.query_growth == 0) return {};
  return {gain, rope.query_growth, rope.original_context};
}

ops::AttentionOptions options_of(const Attention& block, StepBuilder& step, const LayerCache& shape) {
  const uint32_t head_dim = shape.head_dim;
  ops::AttentionOptions options{.head = ops::padded_head(head_dim),
                                .window = shape.window,
                                .span = step.shape.span,
                                .scale = block.scale,
                                .soft_cap = block.soft_cap};
  const Rope& rope = step.config.ropes[block.rope];
  const float gain = has_gain_in_scale(rope) ? gain_of(rope) : 1;
  if (options.head != head_dim || gain != 1)
    options.scale = gain * ops::AttentionOptions{.head = head_dim, .scale = block.scale}.effective_scale();
  if (block.sinks.weight != nullptr) options.sinks = step.read(block.sinks);
  return options;
}

Value resized(Graph& g, Value x, uint32_t head_dim, uint32_t wanted) {
  return head_dim == wanted ? x : g.named(g[x].name + "_resized", ops::resize_heads(g, x, head_dim, wanted));
}

Value attend(StepBuilder& step, const KvAccess& kv, const std::array<Value, 3>& qkv,
             const ops::AttentionOptions& options) {
  Graph& g = step.graph;
  const auto [q, k, v] = qkv;
  if (step.mixed) {
    ops::KvCache of_singles = kv.cache;
    of_singles.positions = step.mixed->lengths;
    const Value singles = g.named("attended_singles", ops::attention(g, q, k, v, of_singles, options));
    return ops::attention_rows(g, q, k, v, kv.cache, kv.segments, singles, options);
  }
  if (!kv.splits) return ops::attention(g, q, k, v, kv.cache, options);
  const uint32_t together = options.window == 0 ? step.shape.together : 1;
  const Value splits = together == 1
                           ? ops::attention_part(g, q, k, v, kv.cache, *kv.splits, options)
                           : ops::attention_span(g, q, k, v, kv.cache, *kv.splits, options, together);
  return ops::merge(g, g.named("attended_parts", splits), kv.splits->owners, step.shape.rows(), options.head,
                    {together, g[q].shape.cols / g[k].shape.cols});
}

}  // namespace

std::string frequencies_name(size_t rope) {
  return rope == 0 ? "frequencies" : fmt::format("frequencies_{}", rope);
}

Layout frequencies_layout(const Rope& rope) {
  return {.dtype = kF32, .rows = rope.long_frequencies.empty() ? 1U : 2U, .cols = rope.head_dim() / 2};
}

void Attention::interleave_heads(const Config& config) const {
  const Rope& own = config.ropes.at(rope);
  require(interleaves(*this) || own.paired == own.head_dim(),
          "keys that are also values cannot have partial RoPE");
  for (const Param param : {q.matrix, q.bias, q_norm, k.matrix, k.bias, k_norm}) {
    if (param.weight == nullptr) continue;
    param.weight->heads.size = own.head_dim();
    param.weight->heads.paired = interleaves(*this) ? own.paired : 0;
  }
}

std::array<Value, 3> Attention::project(StepBuilder& step, Value x) const {
  Graph& g = step.graph;
  const Value frequencies = frequencies_of(step, rope);
  const ops::Pairs pairs = interleaves(*this) ? ops::Pairs::kAdjacent : ops::Pairs::kHalves;
  const auto rotated = [&](const Linear& layer, Value heads, const ops::RopeScaling& scaling = {}) {
    return g.named(layer.name, ops::rope(g, heads, step.positions, frequencies, kBf16, pairs, scaling));
  };
  // The heads of many rows go through memory, and through an arena that has room for only a few.
  const DType early = g[x].shape.is_tall() ? kBf16 : kF32;
  const Value queries = step.only_appends ? Value{}
                                          : rotated(q, normed(step, q_norm, step.linear(q, x, early), early),
                                                    query_scaling(step.config.ropes[rope]));
  const Value raw_keys = step.linear(k, x, early), keys = rotated(k, normed(step, k_norm, raw_keys, early));
  if (v.matrix.weight == nullptr) {
    ensure(v_norm.weight != nullptr, "keys that are also values have a norm");
    return {queries, keys, step.rms_norm(v_norm, raw_keys, kBf16)};
  }
  const Value values = step.linear(v, x, v_norm.weight != nullptr ? kF32 : kBf16);
  return {queries, keys, g.named(v.name, normed(step, v_norm, values, kBf16))};
}

Value Attention::operator()(StepBuilder& step, Value x) const {
  ensure(q.matrix.weight->heads.size != 0, "the family has called interleave_heads");
  Graph& g = step.graph;
  const KvAccess kv = step.kv();
  const uint32_t head_dim = kv.shape.head_dim;
  ensure(step.config.ropes[rope].head_dim() == head_dim, "a layer's RoPE is for its size of head");
  if (step.only_appends) {
    const auto [none, keys, values] = project(step, x);
    const uint32_t head = ops::padded_head(head_dim);
    const Value padded_keys = resized(g, keys, head_dim, head);
    ops::append(g, padded_keys, resized(g, values, head_dim, head), kv.cache, head);
    return x;
  }
  const ops::AttentionOptions options = options_of(*this, step, kv.shape);
  std::array<Value, 3> qkv = project(step, x);
  const bool is_gated = gate.matrix.weight != nullptr;
  const Value gates = is_gated ? step.linear(gate, x, kBf16) : Value{};
  for (Value& heads : qkv) heads = resized(g, heads, head_dim, options.head);
  Value attended =
      step.attend ? step.attend(kv, qkv, options) : g.named("attended", attend(step, kv, qkv, options));
  if (!step.attend) ops::append(g, qkv[1], qkv[2], kv.cache, options.head);
  attended = resized(g, attended, options.head, head_dim);
  if (is_gated)
    attended = g.named("attended_gated", ops::swiglu(g, gates, attended, kBf16, ops::Activation::kSigmoid));
  return step.linear(o, step.rows_still_needed(attended), result);
}

}  // namespace headrace::llm
