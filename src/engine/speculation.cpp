#include "engine/speculation.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace headrace::llm {
namespace {

/// A tally starts as if from this many trials, and each trial fades those before it by this factor.
constexpr double kPriorTrials = 4, kFading = 0.97;

constexpr double kIdleFading = 0.99;

/// To cancel costs the step that is under way, and for a small model as much again until the kernel has left.
constexpr double kCancelSteps = 2;

double expected_tokens(const Offer& offer, uint32_t span) {
  double tokens = 0;
  for (const std::vector<double>& own : offer.chances)
    tokens += std::accumulate(own.begin(), own.begin() + std::min<ptrdiff_t>(std::ssize(own), span - 1), 1.0);
  return tokens;
}

}  // namespace

uint32_t Acceptance::tally_for(uint32_t streak) {
  return std::min<uint32_t>(std::bit_width(streak), kTallies - 1);
}

void Acceptance::add(uint32_t streak, bool is_right) {
  Tally& tally = tallies_[tally_for(streak)];
  tally = {kFading * tally.hits + (is_right ? 1 : 0), kFading * tally.trials + 1};
}

void Acceptance::fade() {
  for (Tally& tally : tallies_) tally = {kIdleFading * tally.hits, kIdleFading * tally.trials};
}

std::vector<double> Acceptance::chances(uint32_t streak, uint32_t count) const {
  std::vector<double> all(count);
  double chance = 1;
  for (uint32_t i = 0; i < count; ++i) {
    const Tally& tally = tallies_[tally_for(streak + i)];
    chance *= (tally.hits + kPriorTrials * prior_(streak + i)) / (tally.trials + kPriorTrials);
    all[i] = chance;
  }
  return all;
}

uint32_t choose_span(const Offer& offer, const std::function<double(uint32_t span)>& step_ns) {
  // No round is quicker than a decode step. Spans that cannot win even so are not priced, since the cost
  // model takes time.
  const double lost_steps = offer.cancels ? kCancelSteps : 0;
  uint32_t best = 1;
  double most = expected_tokens(offer, 1), least_steps = 1;  // tokens for the time of a decode step
  for (const uint32_t wanted : kSpans) {
    const uint32_t span = std::min(wanted, offer.most_span);
    const double tokens = expected_tokens(offer, span);
    if (tokens <= most * (least_steps + lost_steps)) continue;
    const double round_ns = step_ns(span);
    if (std::isinf(round_ns)) break;
    least_steps = std::max(least_steps, round_ns / step_ns(1));
    if (tokens <= most * (least_steps + lost_steps)) continue;
    most = tokens / (least_steps + lost_steps);
    best = span;
  }
  return best;
}

}  // namespace headrace::llm
