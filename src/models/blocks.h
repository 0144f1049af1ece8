// The blocks that families build their layers from. Values are bf16 where they feed a matmul or join the
// residual stream, and stay f32 between a matmul and the next such place.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "graph/graph.h"
#include "models/config.h"
#include "models/weights.h"
#include "ops/attention/op.h"

namespace headrace::llm {

/// A decode step has one new token for each sequence. A prefill step has one sequence and many new tokens.
struct StepShape {
  uint32_t sequences = 1, new_tokens = 1;
  uint32_t kv_splits = 0;  // if not zero, layers without a window attend in this many splits in all

  uint32_t rows() const { return sequences * new_tokens; }
};

struct StepBuilder;

/// Changes the outputs of some linear layers. This is all that blocks and steps see of adapters.
class LinearHook {
 public:
  virtual ~LinearHook() = default;
  virtual void declare_inputs(StepBuilder& step) const = 0;
  virtual bool changes(const Weight& weight) const = 0;
  /// Returns the new output of a layer that has given `y` for `x`, before its bias.
  virtual Value apply(StepBuilder& step, const Linear& layer, Value x, Value y, DType result) const = 0;
};

/// The graph of one step, while blocks add to it.
struct StepBuilder {
  /// These declare a tensor at its first use, so that a graph lists only what it reads.
  TensorId tensor(const std::string& name, const Layout& layout);
  Value input(const std::string& name, const Layout& layout);
  Value read(Param param);

  Value linear(const Linear& layer, Value x, DType result);
  Value rms_norm(Param weight, Value x, DType result);

  const Config& config;
  StepShape shape;
  const LinearHook* hook = nullptr;
  Graph graph;
  std::map<std::string, TensorId> tensors;
  std::map<std::string, Value> inputs;

  // What attention reads. The cache's `data` is set from `cache_tensor` for each layer.
  uint32_t layer_index = 0;
  TensorId cache_tensor{};
  ops::KvCache cache{};
  Value frequencies{};
  std::optional<ops::KvSplits> kv_splits;
};

using Block = std::function<Value(StepBuilder& step, Value x)>;

/// Causal attention with RoPE over the paged KV cache, which it also appends to.
struct Attention {
  Linear q, k, v, o;
  Param q_norm, k_norm;  // of each head, if the model has them

  /// Asks for the order of rows that RoPE needs; see Weight::rope_head_dim. Call it before the block is used.
  void interleave_heads(uint32_t head_dim) const;
  /// The queries and the keys after RoPE, and the values.
  std::array<Value, 3> project(StepBuilder& step, Value x) const;
  Value operator()(StepBuilder& step, Value x) const;
};

/// down(SiLU(gate(x)) * up(x))
struct GatedMlp {
  Linear gate, up, down;

  Value operator()(StepBuilder& step, Value x) const;
};

/// x += attention(norm(x)), and then x += mlp(norm(x)).
struct PreNormLayer {
  Param attention_norm;
  Block attention;
  Param mlp_norm;
  Block mlp;

  Value operator()(StepBuilder& step, Value x) const;
};

constexpr uint32_t kMaxChunkRows = 2048;

}  // namespace headrace::llm
