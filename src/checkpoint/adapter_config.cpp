#include "checkpoint/adapter_config.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <regex>
#include <set>
#include <utility>
#include <vector>

#include "base/json.h"
#include "checkpoint/adapter.h"
#include "isa/require.h"

namespace headrace::llm {
namespace {

constexpr size_t kMaxBytes = 1 << 20, kMaxPatternLength = 256;
constexpr double kMaxAlpha = 1e6;

/// `bias` is not read. It changes the model only by the tensors that it adds to the file, which are none if
/// the model has no biases, and load_adapter() refuses those.
void require_plain_lora(const Json& config) {
  if (config["peft_type"].string() != "LORA") config["peft_type"].refuse("only LORA is supported");
  const std::set<std::string> variants{"lora_bias",         "modules_to_save",   "trainable_token_indices",
                                       "layer_replication", "target_parameters", "alora_invocation_tokens"};
  // PEFT names its other variants use_* or *_config, and adds more with each release. These leave inference
  // as it is, or count only with an init_lora_weights that is refused below. QA-LoRA changes only GPTQ
  // layers.
  const std::set<std::string> harmless{"use_rslora",     "use_qalora",      "astra_config",
                                       "corda_config",   "eva_config",      "loftq_config",
                                       "lora_ga_config", "megatron_config", "monteclora_config",
                                       "runtime_config", "velora_config"};
  for (const std::string& key : config.keys()) {
    const bool is_variant = variants.contains(key) || key.starts_with("use_") || key.ends_with("_config");
    if (is_variant && !harmless.contains(key) && config[key].is_truthy())
      config[key].refuse("only plain LoRA is supported");
  }
  if (const Json start = config["init_lora_weights"]; start.is_string()) {
    std::string name = start.string();
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    if (!std::set<std::string>{"eva", "gaussian", "mica", "nora", "orthogonal"}.contains(name))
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
