#include "checkpoint/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

namespace headrace::llm {

std::string canonical_name(std::string_view stored) {
  // A wrapper may hold any module, so these may stand anywhere in a name. `default` is PEFT's name for an
  // adapter.
  constexpr auto kWrappers =
      std::to_array<std::string_view>({"module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module",
                                       "_checkpoint_wrapped_module", "default"});
  std::string name;
  for (const auto range : std::views::split(stored, '.')) {
    const std::string_view part(range.begin(), range.end());
    if (std::ranges::count(kWrappers, part) != 0) continue;
    if (name.empty() && (part == "model" || part == "base_model")) continue;
    name.append(".").append(part);
  }
  return name.starts_with(".lm_head.") ? name.substr(1) : "model" + name;
}

std::vector<StoredPart> Weight::stored_parts(uint32_t plane, bool fused) const {
  const std::string& stored = stored_names[plane];
  const uint64_t rows = part_rows(), cols = part_cols();
  if (kind != WeightKind::kMatrix) return {{stored, {cols}}};
  if (experts == 0) return {{stored, {rows, cols}}};
  const std::string projection = name.substr(0, name.find('_'));
  std::vector<StoredPart> parts;
  for (uint64_t expert = 0; expert < experts; ++expert) {
    if (!fused) {
      parts.push_back({fmt::format("{}.{}.{}_proj.weight", stored, expert, projection), {rows, cols}});
    } else if (projection == "down") {
      parts.push_back({stored + ".down_proj", {experts, rows, cols}, expert * rows});
    } else {
      parts.push_back({stored + ".gate_up_proj",
                       {experts, 2 * rows, cols},
                       (2 * expert + (projection == "up" ? 1 : 0)) * rows});
    }
  }
  return parts;
}

std::vector<Weight> weights_of(const Config& config) {
  using enum WeightKind;
  std::vector<Weight> weights;
  const auto once = [&](std::string_view name, std::string_view stored, WeightKind kind, uint32_t rows) {
    weights.push_back(
        {std::string(name), kind, {.rows = rows, .cols = config.hidden}, {std::string(stored)}});
  };
  std::vector<uint32_t> layers(config.layers);  // that have the weights to come
  std::iota(layers.begin(), layers.end(), 0);
  const auto each_layer = [&](const std::string& name, const std::string& stored, WeightKind kind,
                              uint32_t rows, uint32_t cols) {
    if (layers.empty()) return;
    Weight weight{name, kind, {.planes = static_cast<uint32_t>(layers.size()), .rows = rows, .cols = cols}};
    for (const uint32_t layer : layers) {
      weight.stored_names.push_back(fmt::format("model.layers.{}.{}", layer, stored));
    }
    weights.push_back(std::move(weight));
  };
  const auto norm = [&](const std::string& name, const std::string& module, uint32_t cols) {
    each_layer(name, module + ".weight", kNorm, 1, cols);
  };
  const auto linear = [&](const std::string& name, const std::string& module, uint32_t outputs,
                          uint32_t inputs, bool bias) {
    each_layer(name + "_weight", module + ".weight", kMatrix, outputs, inputs);
    if (bias) each_layer(name + "_bias", module + ".bias", kBias, 1, outputs);
  };

  const uint32_t q_cols = config.heads * config.head;
  const uint32_t kv_cols = config.kv_heads * config.head;
  once(kEmbedding, kStoredEmbedding, kMatrix, config.vocab);
  norm("attention_norm", "input_layernorm", config.hidden);
  linear("q", "self_attn.q_proj", q_cols, config.hidden, config.qkv_bias);
  linear("k", "self_attn.k_proj", kv_cols, config.hidden, config.qkv_bias);
  if (config.qk_norm) {
    norm("q_norm", "self_attn.q_norm", config.head);
    norm("k_norm", "self_attn.k_norm", config.head);
  }
  for (Weight& weight : weights) {
    if (weight.name.starts_with("q_") || weight.name.starts_with("k_")) weight.paired_head = config.head;
  }
  linear("v", "self_attn.v_proj", kv_cols, config.hidden, config.qkv_bias);
  linear("o", "self_attn.o_proj", config.hidden, q_cols, config.output_bias);
  norm("mlp_norm", "post_attention_layernorm", config.hidden);
  const Experts& experts = config.experts;
  std::erase_if(layers, [&](uint32_t layer) { return std::ranges::binary_search(experts.layers, layer); });
  linear("gate", "mlp.gate_proj", config.intermediate, config.hidden, config.mlp_bias);
  linear("up", "mlp.up_proj", config.intermediate, config.hidden, config.mlp_bias);
  linear("down", "mlp.down_proj", config.hidden, config.intermediate, config.mlp_bias);
  layers = experts.layers;
  const uint32_t width = experts.count * experts.intermediate;
  each_layer("router", "mlp.gate.weight", kMatrix, experts.count, config.hidden);
  each_layer("gate_experts", "mlp.experts", kMatrix, width, config.hidden);
  each_layer("up_experts", "mlp.experts", kMatrix, width, config.hidden);
  each_layer("down_experts", "mlp.experts", kMatrix, config.hidden, width);
  for (Weight& weight : weights) {
    if (weight.name.ends_with("_experts")) weight.experts = experts.count;
    weight.side_by_side = weight.name == "down_experts";
  }
  once("final_norm", "model.norm.weight", kNorm, 1);
  if (!config.tied) once(kHead, kStoredHead, kMatrix, config.vocab);
  return weights;
}

std::vector<Weight> factors_of(const Config& config, const BankShape& bank) {
  std::vector<Weight> factors;
  for (const Weight& weight : weights_of(config)) {
    if (!bank.weights.contains(weight.name)) continue;
    Layout shrink = weight.layout, expand = weight.layout;
    expand.cols = weight.layout.rows;
    shrink.rows = expand.rows = bank.ranks;
    factors.push_back({.name = shrink_of(weight.name), .layout = shrink});
    factors.push_back({.name = expand_of(weight.name), .layout = expand});
  }
  return factors;
}

}  // namespace headrace::llm
