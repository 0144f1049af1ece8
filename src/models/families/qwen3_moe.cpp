// Qwen3-MoE: Qwen3 with a mixture of experts in place of some or all MLPs.
#include <fmt/format.h>

#include <algorithm>

#include "models/experts.h"
#include "models/family.h"
#include "ops/experts/op.h"

namespace headrace::llm {
namespace {

MixtureOfExperts qwen3_experts(Weights& weights, const Config& config) {
  const uint32_t count = config.experts.count, width = config.experts.intermediate, hidden = config.hidden;
  const Slice gate_up{"mlp.experts", "gate_up_proj", {count, uint64_t{2} * width, hidden}};
  const Slice down{"mlp.experts", "down_proj", {count, hidden, width}};
  return {.router = weights.matrix("router", WeightKind::kRouter, "mlp.gate", count, hidden),
          .gate = weights.experts("gate_experts", "gate_proj", gate_up, 0, width),
          .up = weights.experts("up_experts", "up_proj", gate_up, width, width),
          .down = weights.experts("down_experts", "down_proj", down, 0, hidden, /*side_by_side=*/true)};
}

Block qwen3_moe_layer(Weights& weights, const Config& config, uint32_t layer) {
  const bool is_sparse = std::ranges::binary_search(config.experts.layers, layer);
  return llama_layer_of(weights, config, qwen3_attention(weights, config),
                        is_sparse ? Block(qwen3_experts(weights, config)) : llama_mlp(weights, config));
}

/// transformers writes the count under either key.
uint32_t count_of_experts(const Json& json) {
  const Json old_key = json["num_experts"], new_key = json["num_local_experts"];
  const auto count = [](const Json& key) {
    return static_cast<uint32_t>(key.integer(0, ops::kRouteMaxExperts));
  };
  if (old_key.is_absent()) return new_key.is_absent() ? 128 : count(new_key);
  if (!new_key.is_absent() && count(new_key) != count(old_key)) new_key.refuse("num_experts differs");
  return count(old_key);
}

void read_qwen3_moe(const Json& json, Config& config) {
  config.qkv_bias = config.output_bias = json["attention_bias"].boolean_or(false);
  if (json["layer_types"].is_given())
    json["layer_types"].refuse("the qwen3_moe architecture has no such key");
  set_windows(json, json["use_sliding_window"].boolean_or(false) ? sliding_window(json) : 0, 0, config);

  Experts& experts = config.experts;
  experts.count = count_of_experts(json);
  if (experts.count == 0) return;
  const Json top = json["num_experts_per_tok"], width = json["moe_intermediate_size"];
  experts.top = top.size_or(8, ops::kRouteMaxExperts);
  if (experts.top > experts.count)
    top.refuse(fmt::format("a token cannot choose {} of {} experts", experts.top, experts.count));
  experts.intermediate = width.size_or(768, UINT16_MAX);
  if (experts.intermediate % (kLineBytes / 2) != 0)
    width.refuse(fmt::format("it must be a multiple of {}", kLineBytes / 2));
  experts.normalises = json["norm_topk_prob"].boolean_or(false);

  const uint32_t step = json["decoder_sparse_step"].size_or(1, INT32_MAX);
  for (uint32_t layer = step - 1; layer < config.layers; layer += step) experts.layers.push_back(layer);
  if (!json["mlp_only_layers"].is_given()) return;
  for (const Json& dense : json["mlp_only_layers"].items())
    std::erase(experts.layers, dense.integer(0, INT32_MAX));
}

}  // namespace

constinit const Family kQwen3Moe{"qwen3_moe",
                                 "Qwen3Moe",
                                 {.vocab = 151936,
                                  .hidden = 2048,
                                  .intermediate = 6144,
                                  .layers = 24,
                                  .max_positions = 32768,
                                  .kv_heads = 4},
                                 read_qwen3_moe,
                                 qwen3_moe_layer};

}  // namespace headrace::llm
