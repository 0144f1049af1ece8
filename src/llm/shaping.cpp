#include "llm/shaping.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "isa/require.h"

namespace headrace::llm {
namespace {

/// It loses every draw, and stays finite at the least temperature.
constexpr float kForbidden = -1e30F;

}  // namespace

void require_shaping(const Shaping& shaping, uint32_t vocab) {
  const auto within = [](const char* name, float value, float least, float most) {
    require(value >= least && value <= most, "{} is {}, but it must be from {} to {}", name, value, least,
            most);
  };
  within("presence_penalty", shaping.presence_penalty, -2, 2);
  within("frequency_penalty", shaping.frequency_penalty, -2, 2);
  within("repetition_penalty", shaping.repetition_penalty, 0.01F, 100);
  for (const auto& [token, bias] : shaping.bias) {
    require(token >= 0 && static_cast<uint32_t>(token) < vocab,
            "logit_bias has token id {}, which is outside the vocabulary (vocab_size is {})", token, vocab);
    within("a logit_bias", bias, -100, 100);
  }
}

void reshape(std::span<float> logits, const Shaping& shaping, std::span<const int32_t> tokens,
             size_t prompt_length, const std::optional<TokenMask>& allowed) {
  if (const float penalty = shaping.repetition_penalty; penalty != 1) {
    for (const int32_t token : std::set(tokens.begin(), tokens.end()))
      logits[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
  }
  std::vector<bool> seen(logits.size());
  for (const int32_t token : tokens.subspan(prompt_length)) {
    logits[token] -= shaping.frequency_penalty + (seen[token] ? 0 : shaping.presence_penalty);
    seen[token] = true;
  }
  for (const auto& [token, bias] : shaping.bias) logits[token] += bias;
  for (size_t i = 0; allowed && i < logits.size(); ++i) {
    if (i / 8 >= allowed->size() || ((*allowed)[i / 8] >> i % 8 & 1) == 0) logits[i] = kForbidden;
  }
}

std::vector<Logprob> logprobs_of(std::span<const float> logits, int32_t token, uint32_t likeliest) {
  const float largest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  const auto offset = static_cast<float>(largest + std::log(total));

  std::vector<int32_t> best(std::min<size_t>(likeliest, logits.size()));
  std::ranges::partial_sort_copy(
      std::views::iota(0, static_cast<int32_t>(logits.size())), best,
      [&](int32_t a, int32_t b) { return std::pair(logits[b], a) < std::pair(logits[a], b); });
  std::vector<Logprob> result{{token, logits[token] - offset}};
  for (const int32_t other : best) result.push_back({other, logits[other] - offset});
  return result;
}

}  // namespace headrace::llm
