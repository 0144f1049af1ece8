// Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.
#include "models/family.h"

namespace headrace::llm {

void set_qwen2_windows(const Json& json, Config& config) {
  const Json first = json["max_window_layers"];
  set_windows(json, json["use_sliding_window"].boolean_or(false) ? sliding_window(json) : 0,
              first.is_given() ? static_cast<uint32_t>(first.integer(0, INT32_MAX)) : 28, config);
}

namespace {

void read_qwen2(const Json& json, Config& config) {
  config.qkv_bias = true;
  set_qwen2_windows(json, config);
}

}  // namespace

constinit const Family kQwen2{
    "qwen2",
    "Qwen2",
    {.vocab = 151936, .intermediate = 22016, .max_positions = 32768, .kv_heads = 32},
    read_qwen2,
    llama_layer};

}  // namespace headrace::llm
