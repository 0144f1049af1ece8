// What the host does with a step's logits, for the few requests that need more than the device's draw.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace headrace::llm {

struct Shaping {
  float presence_penalty = 0,
        frequency_penalty = 0;   // taken off for a token of the output, and for each time
  float repetition_penalty = 1;  // as in transformers, for the prompt's tokens too
  std::map<int32_t, float> bias;
  bool guided = false;               // each token must be one that Engine::allow has named
  std::optional<uint32_t> logprobs;  // report each token's, and those of this many of the likeliest

  bool changes_logits() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1 || !bias.empty() ||
           guided;
  }
};

/// Bit i % 8 of byte i / 8 stands for token i.
using TokenMask = std::vector<uint8_t>;

struct Logprob {
  int32_t token = 0;
  float value = 0;
};

/// Throws InputError if a setting is out of range.
void require_shaping(const Shaping& shaping, uint32_t vocab);

/// `tokens` are the prompt's `prompt_length` and then the output's. The logits stay finite.
void reshape(std::span<float> logits, const Shaping& shaping, std::span<const int32_t> tokens,
             size_t prompt_length, const std::optional<TokenMask>& allowed);

/// That of `token`, and then those of the `likeliest` tokens in order.
std::vector<Logprob> logprobs_of(std::span<const float> logits, int32_t token, uint32_t likeliest);

}  // namespace headrace::llm
