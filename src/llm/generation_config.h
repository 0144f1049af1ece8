// How a checkpoint asks to be sampled.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "headrace/llm.h"
#include "llm/json.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// The defaults are those of transformers.
struct GenerationConfig {
  bool do_sample = false;
  float temperature = 1;
  uint32_t top_k = 50;
  float top_p = 1;
  std::vector<int32_t> end_tokens;
  std::vector<std::string> notices;  // settings that would change the answer, and that we do not apply
};

/// `generation` is generation_config.json, or config.json again if there is none. End tokens come
/// from both.
GenerationConfig parse_generation_config(const Json& config, const Json& generation);

GenerationConfig read_generation_config(const std::filesystem::path& folder);

/// The caller's settings, with the checkpoint's for those left empty. Throws InputError if one is out
/// of range.
ops::SampleSettings choose_sampling(const GenerationConfig& defaults, const GenerateOptions& options);

}  // namespace headrace::llm
