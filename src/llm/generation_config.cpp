#include "llm/generation_config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "isa/require.h"
#include "llm/input_file.h"

namespace headrace::llm {
namespace {

constexpr double kLargestSetting = std::numeric_limits<float>::max();

void add_end_tokens(const Json& ids, std::vector<int32_t>& tokens) {
  if (!ids.is_given()) return;
  for (const Json& id : ids.is_array() ? ids.items() : std::vector{ids}) {
    tokens.push_back(static_cast<int32_t>(id.integer(-1, INT32_MAX)));  // some checkpoints say none by -1
  }
}

std::vector<std::string> unapplied_settings(const Json& generation) {
  std::vector<std::string> notices;
  const auto notice = [&](const char* key) {
    notices.push_back(generation[key].describe() + ", which is not supported and has no effect");
  };
  for (const char* key :
       {"repetition_penalty", "encoder_repetition_penalty", "typical_p", "num_beams", "guidance_scale"}) {
    if (generation[key].number_or(1, -kLargestSetting, kLargestSetting) != 1) notice(key);
  }
  for (const char* key : {"min_p",
                          "top_h",
                          "epsilon_cutoff",
                          "eta_cutoff",
                          "penalty_alpha",
                          "presence_penalty",
                          "frequency_penalty",
                          "no_repeat_ngram_size",
                          "encoder_no_repeat_ngram_size",
                          "min_length",
                          "min_new_tokens",
                          "bad_words_ids",
                          "force_words_ids",
                          "suppress_tokens",
                          "begin_suppress_tokens",
                          "sequence_bias",
                          "forced_bos_token_id",
                          "forced_eos_token_id",
                          "exponential_decay_length_penalty",
                          "stop_strings",
                          "token_healing",
                          "dola_layers",
                          "watermarking_config"}) {
    if (generation[key].is_truthy()) notice(key);
  }
  return notices;
}

Json read_json(const std::filesystem::path& path) { return Json::parse(read_text(path), path.string()); }

uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace

GenerationConfig parse_generation_config(const Json& config, const Json& generation) {
  GenerationConfig result;
  result.do_sample = generation["do_sample"].boolean_or(result.do_sample);
  result.temperature =
      static_cast<float>(generation["temperature"].number_or(result.temperature, 0, kLargestSetting));
  result.top_p = static_cast<float>(generation["top_p"].number_or(result.top_p, 0, 1));
  if (const Json top_k = generation["top_k"]; top_k.is_given()) {
    result.top_k =
        static_cast<uint32_t>(std::max<int64_t>(top_k.integer(-1, INT32_MAX), 0));  // -1 is off too
  }
  add_end_tokens(config["eos_token_id"], result.end_tokens);
  add_end_tokens(generation["eos_token_id"], result.end_tokens);
  result.notices = unapplied_settings(generation);
  return result;
}

GenerationConfig read_generation_config(const std::filesystem::path& folder) {
  const Json config = read_json(folder / "config.json");
  const std::filesystem::path path = folder / "generation_config.json";
  return parse_generation_config(config, is_present(path) ? read_json(path) : config);
}

ops::SampleSettings choose_sampling(const GenerationConfig& defaults, const GenerateOptions& options) {
  // A caller who turns a filter on means to sample, whatever the checkpoint prefers.
  const bool samples = defaults.do_sample || options.top_k.value_or(0) > 0 || options.top_p.value_or(1) < 1;
  const float temperature = options.temperature.value_or(samples ? defaults.temperature : 0);
  const float top_p = options.top_p.value_or(defaults.top_p);
  require(std::isfinite(temperature) && temperature >= 0, "temperature is {}, but it must be 0 or more",
          temperature);
  require(top_p >= 0 && top_p <= 1, "top_p is {}, but it must be from 0 to 1", top_p);
  return ops::sample_settings(temperature, options.top_k.value_or(defaults.top_k), top_p,
                              options.seed ? *options.seed : fresh_seed());
}

}  // namespace headrace::llm
