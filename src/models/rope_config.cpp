#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <string>
#include <string_view>

#include "models/family.h"

namespace headrace::llm {
namespace {

constexpr double kDefaultTheta = 10000;
constexpr double kSmallest = 1e-6;
constexpr double kLargest = 1e15;

constexpr auto kKnownKeys = std::to_array<std::string_view>(
    {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "low_freq_factor",
     "high_freq_factor", "original_max_position_embeddings"});

Json first_given(const Json& preferred, const Json& other) {
  return preferred.is_given() ? preferred : other;
}

/// Llama 3 slows by `factor` the pairs that turned few times over the original context, keeps those that
/// turned many times, and blends the two between.
void scale_as_llama3(std::vector<double>& frequencies, const Json& rope, double original_context) {
  const double factor = rope["factor"].number(kSmallest, kLargest);
  const double few = rope["low_freq_factor"].number(kSmallest, kLargest);
  const double many = rope["high_freq_factor"].number(kSmallest, kLargest);
  if (many < few) rope["high_freq_factor"].refuse("it must not be below low_freq_factor");
  for (double& frequency : frequencies) {
    const double turns = original_context * frequency / (2 * std::numbers::pi);
    if (turns >= many) continue;
    frequency *= turns <= few ? 1 / factor : std::lerp(1 / factor, 1.0, (turns - few) / (many - few));
  }
}

}  // namespace

std::vector<float> rope_frequencies(const Json& config, uint32_t head_dim, uint32_t max_positions) {
  // The order of preference among keys is that of transformers.
  const Json nested = config["rope_scaling"].is_truthy() ? config["rope_scaling"] : config["rope_parameters"];
  const bool is_nested = nested.is_given();
  const Json& rope = is_nested ? nested : config;
  const auto setting = [&](const std::string& key) { return first_given(rope[key], config[key]); };

  const Json kind_key = first_given(rope["rope_type"], rope["type"]);
  const std::string kind = is_nested && kind_key.is_given() ? kind_key.string() : "default";
  if (kind != "default" && kind != "linear" && kind != "llama3") {
    kind_key.refuse("the supported kinds of RoPE are default, linear and llama3");
  }
  if (is_nested) {
    for (const std::string& key : rope.keys()) {
      if (std::ranges::count(kKnownKeys, key) == 0) rope[key].refuse("that RoPE setting is not supported");
    }
    if (!kind_key.is_given() && rope["factor"].is_given()) rope["rope_type"].refuse("a factor needs one");
  }
  const Json rotated = setting("partial_rotary_factor");
  if (rotated.number_or(1, 0, 1) != 1) rotated.refuse("only RoPE over the whole head is supported");

  const double theta = setting("rope_theta").number_or(kDefaultTheta, 1, kLargest);
  const double slowdown = kind == "linear" ? rope["factor"].number(kSmallest, kLargest) : 1;
  std::vector<double> frequencies(head_dim / 2);
  for (uint32_t i = 0; i < head_dim / 2; ++i)
    frequencies[i] = std::pow(theta, -2.0 * i / head_dim) / slowdown;
  if (kind == "llama3") {
    const std::string key = "original_max_position_embeddings";
    scale_as_llama3(frequencies, rope,
                    first_given(config[key], rope[key]).number_or(max_positions, 1, kLargest));
  }
  return {frequencies.begin(), frequencies.end()};
}

}  // namespace headrace::llm
