#include "engine/logits.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace headrace::llm {
namespace {

// Both values lose every draw, and stay finite at the least temperature. If a mask allows only suppressed
// tokens, as at the end of a schema that is shorter than min_tokens, the mask decides.
constexpr float kSuppressed = -1e29F, kMasked = -1e30F;

template <class List>
bool has_any(const std::optional<List>& list) {
  return list && !list->empty();
}

void penalise(std::span<float> logits, const GenerateOptions& settings, const History& history) {
  if (const float penalty = settings.repetition_penalty.value_or(1); penalty != 1) {
    std::vector<bool> seen(logits.size());
    for (const int32_t token : history.tokens) {
      if (!seen[token]) logits[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
      seen[token] = true;
    }
  }
  std::vector<bool> seen(logits.size());
  for (const int32_t token : history.output()) {
    logits[token] -=
        settings.frequency_penalty.value_or(0) + (seen[token] ? 0 : settings.presence_penalty.value_or(0));
    seen[token] = true;
  }
}

void suppress(std::span<float> logits, std::span<const int32_t> tokens) {
  for (const int32_t token : tokens) logits[token] = kSuppressed;
}

void keep_allowed(std::span<float> logits, const TokenMask& allowed) {
  for (size_t i = 0; i < logits.size(); ++i) {
    if (i / 8 >= allowed.size() || (allowed[i / 8] >> i % 8 & 1) == 0) logits[i] = kMasked;
  }
}

}  // namespace

bool needs_processing(const GenerateOptions& settings, const History& history) {
  return has_any(settings.logit_bias) || settings.repetition_penalty.value_or(1) != 1 ||
         settings.presence_penalty.value_or(0) != 0 || settings.frequency_penalty.value_or(0) != 0 ||
         has_any(settings.suppress_tokens) ||
         (history.output().empty() && has_any(settings.begin_suppress_tokens)) ||
         (!history.may_stop && !settings.stop_tokens.empty());
}

void process_logits(std::span<float> logits, const GenerateOptions& settings, const History& history,
                    const std::optional<TokenMask>& allowed) {
  if (settings.logit_bias) {
    for (const auto& [token, bias] : *settings.logit_bias) logits[token] += bias;
  }
  penalise(logits, settings, history);
  if (settings.suppress_tokens) suppress(logits, *settings.suppress_tokens);
  if (settings.begin_suppress_tokens && history.output().empty())
    suppress(logits, *settings.begin_suppress_tokens);
  if (!history.may_stop) suppress(logits, settings.stop_tokens);
  if (allowed) keep_allowed(logits, *allowed);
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
