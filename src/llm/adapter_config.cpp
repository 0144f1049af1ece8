#include "llm/adapter_config.h"

#include <cmath>
#include <regex>
#include <set>
#include <utility>
#include <vector>

#include "isa/require.h"
#include "llm/adapter.h"
#include "llm/json.h"

namespace headrace::llm {
namespace {

constexpr size_t kMaxBytes = 1 << 20, kMaxPatternLength = 256;
constexpr double kMaxAlpha = 1e6;

void require_plain_lora(const Json& config) {
  if (config["peft_type"].string() != "LORA") config["peft_type"].refuse("only LORA is supported");
  for (const char* key : {"lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication",
                          "target_parameters", "alora_invocation_tokens"}) {
    if (config[key].is_truthy()) config[key].refuse("that is not supported");
  }
  // PEFT names its variants so, and adds more with each release. These few leave the product as it is.
  const std::set<std::string> harmless{"use_rslora", "eva_config", "corda_config", "lora_ga_config",
                                       "megatron_config"};
  for (const std::string& key : config.keys()) {
    if ((key.starts_with("use_") || key.ends_with("_config")) && !harmless.contains(key) &&
        config[key].is_truthy())
      config[key].refuse("that is not supported");
  }
  if (const Json bias = config["bias"]; bias.is_given() && bias.string() != "none")
    bias.refuse("trained biases are not supported");
  if (const Json start = config["init_lora_weights"]; start.is_string()) {
    const std::string name = start.string();
    if (name != "gaussian" && name != "eva" && name != "orthogonal" && name != "nora")
      start.refuse("that may change the model's own weights; have PEFT convert it to plain LoRA as it saves");
  }
}

/// A number for each module: that of the first pattern which matches the end of its name from a dot on.
class Patterns {
 public:
  using Read = double (*)(const Json&);

  Patterns(const Json& usual, const Json& patterns, std::string_view text, Read read)
      : usual_(usual.is_given() ? read(usual) : kPeftDefault) {
    if (!patterns.is_truthy()) return;
    for (const std::string& key : patterns.keys_as_in(text)) {
      if (key.size() > kMaxPatternLength)
        patterns[key].refuse(fmt::format("a pattern has at most {} characters", kMaxPatternLength));
      // Python and ECMAScript read other escaped letters differently.
      if (std::regex_search(key, std::regex(R"(\\(?![dDwWsSbB])[A-Za-z])")))
        patterns[key].refuse(
            R"(of escaped letters, its key may have only \d, \w, \s, \b and their capitals)");
      try {
        // libstdc++'s flag rules out backtracking, so that no pattern can take for ever.
        entries_.emplace_back(
            std::regex("(.*\\.)?(" + key + ")", std::regex::ECMAScript | std::regex_constants::__polynomial),
            read(patterns[key]));
      } catch (const std::regex_error& error) {
        patterns[key].refuse(
            fmt::format("its key is no regular expression that we can read: {}", error.what()));
      }
    }
  }

  double of(const std::string& module) const {
    for (const auto& [pattern, value] : entries_) {
      if (std::regex_match(module, pattern)) return value;
    }
    return usual_;
  }

 private:
  static constexpr double kPeftDefault = 8;

  double usual_;
  std::vector<std::pair<std::regex, double>> entries_;
};

}  // namespace

AdapterConfig parse_adapter_config(std::string_view text, std::string_view source) {
  require(text.size() <= kMaxBytes, "{}: has {} bytes, but the limit is {}", source, text.size(), kMaxBytes);
  const Json config = Json::parse(text, source);
  require_plain_lora(config);
  const Patterns ranks(config["r"], config["rank_pattern"], text,
                       [](const Json& rank) { return static_cast<double>(rank.integer(1, kMaxRanks)); });
  const Patterns alphas(config["lora_alpha"], config["alpha_pattern"], text,
                        [](const Json& alpha) { return alpha.number(-kMaxAlpha, kMaxAlpha); });
  return [=, is_stabilised = config["use_rslora"].boolean_or(false)](const std::string& module) {
    const double rank = ranks.of(module);
    return ModuleSettings{static_cast<uint32_t>(rank),
                          alphas.of(module) / (is_stabilised ? std::sqrt(rank) : rank)};
  };
}

}  // namespace headrace::llm
