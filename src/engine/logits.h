// Logits processing on the host, for the requests that need more than the device's draw.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "headrace/llm.h"

namespace headrace::llm {

/// Bit i % 8 of byte i / 8 stands for token i.
using TokenMask = std::vector<uint8_t>;

/// The tokens before the one to be drawn.
struct History {
  std::span<const int32_t> tokens;  // the prompt's, and then the output's
  size_t prompt_length = 0;
  bool may_stop = true;  // false while the output is shorter than min_tokens

  std::span<const int32_t> output() const { return tokens.subspan(prompt_length); }
};

/// Whether process_logits() would do anything, given no mask. Once false, it stays so as the output grows.
bool needs_processing(const GenerateOptions& settings, const History& history);

/// Applies biases, penalties, suppressed tokens and the mask, in that order. The logits stay finite.
void process_logits(std::span<float> logits, const GenerateOptions& settings, const History& history,
                    const std::optional<TokenMask>& allowed);

/// The log-probability of `token`, and then those of the `likeliest` tokens in order.
std::vector<Logprob> logprobs_of(std::span<const float> logits, int32_t token, uint32_t likeliest);

}  // namespace headrace::llm
