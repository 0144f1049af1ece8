#include "checkpoint/config.h"

#include <algorithm>
#include <array>

#include "base/input_file.h"
#include "base/json.h"
#include "checkpoint/folder.h"
#include "checkpoint/rope_config.h"
#include "isa/footprint.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

constexpr uint32_t kMaxLayers = 1024;
constexpr uint32_t kMaxHeads = 1024;
constexpr uint32_t kMaxWidth = 1 << 20;
constexpr uint32_t kMaxVocab = 1 << 22;
constexpr uint32_t kMaxPositions = 1 << 24;  // RoPE takes a position as a float32
constexpr uint32_t kDefaultWindow = 4096;

uint32_t size_or(const Json& value, uint32_t fallback, uint32_t most) {
  return value.is_absent() ? fallback : static_cast<uint32_t>(value.integer(1, most));
}

/// A size for which null has a meaning of its own.
uint32_t nullable_size(const Json& value, uint32_t if_absent, uint32_t if_null, uint32_t most) {
  return value.is_absent() || value.is_given() ? size_or(value, if_absent, most) : if_null;
}

uint32_t window_of(const Json& json) {
  return nullable_size(json["sliding_window"], kDefaultWindow, 0, INT32_MAX);
}

/// Gives `window` to the layers that `layer_types` marks, or without that key to those from `first` on.
void set_windows(const Json& json, uint32_t window, uint32_t first, Config& config) {
  config.windows.assign(config.layers, 0);
  const Json types = json["layer_types"];
  const std::vector<Json> items = types.is_given() ? types.items() : std::vector<Json>{};
  if (types.is_given() && items.size() != config.layers) {
    types.refuse(fmt::format("it must have an entry for each of {} layers", config.layers));
  }
  for (uint32_t layer = 0; layer < config.layers; ++layer) {
    bool slides = layer >= first;
    if (types.is_given()) {
      const std::string type = items[layer].string();
      slides = type == "sliding_attention";
      if (!slides && type != "full_attention") {
        items[layer].refuse("the supported types are full_attention and sliding_attention");
      }
      if (slides && window == 0) items[layer].refuse("no sliding_window is in force");
    }
    if (slides && window < config.max_positions) config.windows[layer] = window;
  }
}

void set_qwen_windows(const Json& json, Config& config) {
  const Json first = json["max_window_layers"];
  set_windows(json, json["use_sliding_window"].boolean_or(false) ? window_of(json) : 0,
              first.is_given() ? static_cast<uint32_t>(first.integer(0, INT32_MAX)) : 28, config);
}

void read_llama(const Json& json, Config& config) {
  config.qkv_bias = config.output_bias = json["attention_bias"].boolean_or(false);
  config.mlp_bias = json["mlp_bias"].boolean_or(false);
  // transformers would apply such a window to its cache but not to its mask, so there is no right answer.
  if (json["sliding_window"].is_given() && window_of(json) < config.max_positions) {
    json["sliding_window"].refuse("the llama architecture has no window");
  }
  set_windows(json, 0, 0, config);
}

void read_mistral(const Json& json, Config& config) { set_windows(json, window_of(json), 0, config); }

void read_qwen2(const Json& json, Config& config) {
  config.qkv_bias = true;
  set_qwen_windows(json, config);
}

void read_qwen3(const Json& json, Config& config) {
  config.qkv_bias = config.output_bias = json["attention_bias"].boolean_or(false);
  config.qk_norm = true;
  set_qwen_windows(json, config);
}

/// transformers writes the count under either key.
uint32_t count_of_experts(const Json& json) {
  const Json old_key = json["num_experts"], new_key = json["num_local_experts"];
  const auto count = [](const Json& key) { return static_cast<uint32_t>(key.integer(0, kRouteMaxExperts)); };
  if (old_key.is_absent()) return new_key.is_absent() ? 128 : count(new_key);
  if (!new_key.is_absent() && count(new_key) != count(old_key)) new_key.refuse("num_experts differs");
  return count(old_key);
}

void read_qwen3_moe(const Json& json, Config& config) {
  config.qkv_bias = config.output_bias = json["attention_bias"].boolean_or(false);
  config.qk_norm = true;
  if (json["layer_types"].is_given())
    json["layer_types"].refuse("the qwen3_moe architecture has no such key");
  set_windows(json, json["use_sliding_window"].boolean_or(false) ? window_of(json) : 0, 0, config);

  Experts& experts = config.experts;
  experts.count = count_of_experts(json);
  if (experts.count == 0) return;
  const Json top = json["num_experts_per_tok"], width = json["moe_intermediate_size"];
  experts.top = size_or(top, 8, kRouteMaxExperts);
  if (experts.top > experts.count)
    top.refuse(fmt::format("a token cannot choose {} of {} experts", experts.top, experts.count));
  experts.intermediate = size_or(width, 768, UINT16_MAX);
  if (experts.intermediate % (kLineBytes / 2) != 0)
    width.refuse(fmt::format("it must be a multiple of {}", kLineBytes / 2));
  experts.normalises = json["norm_topk_prob"].boolean_or(false);

  const uint32_t step = size_or(json["decoder_sparse_step"], 1, INT32_MAX);
  for (uint32_t layer = step - 1; layer < config.layers; layer += step) experts.layers.push_back(layer);
  if (!json["mlp_only_layers"].is_given()) return;
  for (const Json& dense : json["mlp_only_layers"].items())
    std::erase(experts.layers, dense.integer(0, INT32_MAX));
}

/// A model_type, and the defaults of transformers where they differ between types.
struct Family {
  std::string_view model_type, class_stem;
  uint32_t vocab, intermediate, max_positions;
  uint32_t kv_heads, head;  // 0: derived from the other sizes
  void (*read_features)(const Json&, Config&);
  uint32_t hidden = 4096, layers = 32;
};

constexpr std::array kFamilies{
    Family{"llama", "Llama", 32000, 11008, 2048, 0, 0, read_llama},
    Family{"mistral", "Mistral", 32000, 14336, 131072, 8, 0, read_mistral},
    Family{"qwen2", "Qwen2", 151936, 22016, 32768, 32, 0, read_qwen2},
    Family{"qwen3", "Qwen3", 151936, 22016, 32768, 32, 128, read_qwen3},
    Family{"qwen3_moe", "Qwen3Moe", 151936, 6144, 32768, 4, 0, read_qwen3_moe, 2048, 24},
};

/// A base model will do if its embedding is tied, which its tensors decide. FSDP renames the class that it
/// wraps.
bool is_language_model(std::string_view class_name, const Family& family) {
  if (class_name.starts_with("FSDP")) class_name.remove_prefix(4);
  const std::string stem(family.class_stem);
  return class_name == stem + "ForCausalLM" || class_name == stem + "Model";
}

const Family& family_of(const Json& json) {
  const std::string type = json["model_type"].string();
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  if (family == kFamilies.end()) {
    json["model_type"].refuse("the supported architectures are llama, mistral, qwen2, qwen3 and qwen3_moe");
  }
  if (json["architectures"].is_given()) {
    for (const Json& name : json["architectures"].items()) {
      if (!is_language_model(name.string(), *family))
        name.refuse(
            fmt::format("of the {} models only {}ForCausalLM is supported", type, family->class_stem));
    }
  }
  return *family;
}

constexpr std::string_view kNotQuantised =
    "quantised weights are not supported; use the model in bf16, f16 or f32";

/// ModelOpt also writes its settings for a model that it has left as it was, with no algorithm.
bool states_quantisation(const Json& settings) {
  if (!settings.is_truthy()) return false;
  if (!settings.is_object() || settings["quant_algo"].is_absent()) return true;
  return settings["quant_algo"].is_truthy() || settings["kv_cache_quant_algo"].is_truthy();
}

void refuse_quantisation(const Json& json) {
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    if (states_quantisation(json[key])) json[key].refuse(kNotQuantised);
  }
  for (const char* key : {"dtype", "torch_dtype"}) {
    const std::string type = json[key].is_string() ? json[key].string() : "";
    for (const char* narrow : {"float8", "float4", "int"}) {
      if (type.find(narrow) != std::string::npos) json[key].refuse(kNotQuantised);
    }
  }
}

/// ModelOpt, AutoGPTQ, AutoAWQ and others may leave config.json as it was, and write a file of their own.
void refuse_quantisation_files(const std::filesystem::path& folder) {
  for (const char* name :
       {"hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"}) {
    const std::filesystem::path path = folder / name;
    if (!is_present(path)) continue;
    const Json json = Json::parse(read_text(path), path.string());
    require(!states_quantisation(json["quantization"].is_given() ? json["quantization"] : json),
            "{}: says that the model is quantised, but {}", path.string(), kNotQuantised);
  }
}

/// Keys by which checkpoints of these types ask for arithmetic that we do not do.
void refuse_variants(const Json& json) {
  for (const char* key : {"rope_interleaved", "use_mrope", "no_rope_layers", "attention_chunk_size",
                          "dual_chunk_attention_config", "attn_logit_softcapping", "final_logit_softcapping",
                          "add_cross_attention", "is_encoder_decoder", "pruned_heads", "per_layer_config"}) {
    if (json[key].is_truthy()) json[key].refuse("that feature is not supported");
  }
  if (!json["is_causal"].boolean_or(true)) json["is_causal"].refuse("only causal attention is supported");
  const Json activation = json["hidden_act"];
  if (!activation.is_absent() && activation.string() != "silu" && activation.string() != "swish") {
    activation.refuse("only silu is supported");
  }
}

void read_heads(const Json& json, const Family& family, Config& config) {
  config.heads = size_or(json["num_attention_heads"], 32, kMaxHeads);
  const Json kv_heads = json["num_key_value_heads"];
  config.kv_heads =
      nullable_size(kv_heads, family.kv_heads > 0 ? family.kv_heads : config.heads, config.heads, kMaxHeads);
  if (config.heads % config.kv_heads != 0) {
    kv_heads.refuse(fmt::format("{} does not divide num_attention_heads, {}", config.kv_heads, config.heads));
  }
  const uint32_t derived = config.hidden / config.heads;
  config.head = nullable_size(json["head_dim"], family.head > 0 ? family.head : derived, derived, kMaxWidth);
  if (config.head != 64 && config.head != 128) {
    json["head_dim"].refuse(fmt::format("the head size must be 64 or 128, not {}", config.head));
  }
}

}  // namespace

Config parse_config(std::string_view text, std::string_view source) {
  const Json json = Json::parse(text, source);
  const Family& family = family_of(json);
  refuse_variants(json);

  Config config{
      .model_type = std::string(family.model_type),
      .vocab = size_or(json["vocab_size"], family.vocab, kMaxVocab),
      .hidden = size_or(json["hidden_size"], family.hidden, kMaxWidth),
      .intermediate = size_or(json["intermediate_size"], family.intermediate, kMaxWidth),
      .layers = size_or(json["num_hidden_layers"], family.layers, kMaxLayers),
      .max_positions = size_or(json["max_position_embeddings"], family.max_positions, kMaxPositions),
      .norm_eps = static_cast<float>(json["rms_norm_eps"].number_or(1e-6, 0, 1)),
      .tied = json["tie_word_embeddings"].boolean_or(false),
  };
  read_heads(json, family, config);
  family.read_features(json, config);
  for (const char* key : {"num_experts", "num_local_experts"}) {
    if (json[key].is_truthy() && config.experts.count == 0) json[key].refuse("that feature is not supported");
  }
  config.rope_frequencies = rope_frequencies(json, config.head, config.max_positions);
  refuse_quantisation(json);  // last, since its advice helps only if nothing else stands in the way
  return config;
}

Config read_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = model_file(folder, kConfigFile);
  Config config = parse_config(read_text(path), path.string());
  refuse_quantisation_files(folder);
  return config;
}

}  // namespace headrace::llm
