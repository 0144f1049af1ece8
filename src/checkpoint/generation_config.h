// How a checkpoint asks to be sampled.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "checkpoint/settings.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// Only what generation_config.json states.
struct GenerationConfig {
  GenerateOptions defaults;  // whose stop_tokens are the end tokens
  std::optional<bool> do_sample;
  std::optional<uint32_t> min_length, max_length;  // these count the prompt too
  std::vector<std::string> stop_strings;           // for a caller that has the tokenizer
  std::vector<std::string> unsupported;            // "FILE: KEY is VALUE", for each that is not built
  std::vector<std::string> unsupported_filters;    // likewise, but these matter only if a request samples

  /// Throws InputError if the file asks for a way of generating that is not built.
  void require_supported(bool has_tokenizer) const;
};

/// `generation` is generation_config.json, or config.json again if there is none. End tokens come from both.
/// A key of `overrides` replaces the file's, and a null there removes it.
GenerationConfig parse_generation_config(const Json& config, const Json& generation, const Json& overrides,
                                         uint32_t vocab);

/// `overrides` is the text of a JSON object, or empty.
GenerationConfig read_generation_config(const std::filesystem::path& folder, std::string_view overrides,
                                        uint32_t vocab);

/// Throws InputError if a setting is out of range.
void require_in_range(const GenerateOptions& options, uint32_t vocab);

/// Each setting is the caller's, or else the checkpoint's, or else that of `fallbacks`, which are the
/// defaults of an interface. Throws InputError if one is out of range, or if they sample and so need one of
/// the `unsupported_filters`.
Settings resolve(const GenerationConfig& config, uint32_t vocab, GenerateOptions options,
                 const GenerateOptions& fallbacks = {});

/// The settings of the device's sampler. Each choice of a request uses the seed plus its own number.
ops::SampleSettings sample_settings_of(const GenerateOptions& settings, uint32_t choice = 0);

}  // namespace headrace::llm
