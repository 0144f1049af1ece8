// How a token is drawn, in pieces that both back ends share.
//
// The draw is the argmax of logit / temperature plus Gumbel noise, over the tokens that the filters keep.
// The noise is a hash of seed, position and token, so the result does not depend on how the work is
// split. Ties go to the lowest id.
//
// A filter keeps the tokens up to some *depth*: the distance below the largest scaled logit, in fixed
// point. It finds that depth from two histograms, of the depth's upper and then its lower bits, weighted
// by count for top-k and by probability for top-p. Weights are integers, so their sums have no order.
// Tokens of equal depth stay or go together. Min-p is a depth that the host works out, and comes last. The
// passes over the logits are:
//   the largest logit, if there is a filter; two for top-k; two for top-p, over what top-k kept; the draw.
// With a small k, one pass replaces all but the first. It makes a *shortlist* of the k least depths that
// occur, which is all that the filters and the draw need to see.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "ops/sample/op.h"

namespace headrace::ops {

constexpr int32_t kNoToken = -1;
constexpr uint32_t kLongestShortlist = 128;

constexpr uint32_t kSampleBinBits = 11;
constexpr uint32_t kSampleBins = 1U << kSampleBinBits;
constexpr uint32_t kDeepest = kSampleBins * kSampleBins - 1;  // e^-32 of the likeliest token, or less
constexpr float kDepthsPerNat = (kDeepest + 1) / 32.0F;

struct SampleSettings {
  uint32_t passes = 1;    // see sample_settings()
  float temperature = 0;  // 0: greedy
  uint32_t top_k = 0;     // 0: off
  float top_p = 1;        // 1: off
  uint64_t seed = 0;
  uint32_t min_p_depths = 0;  // how many depths min-p keeps; 0: off
  int32_t given = 0;          // the result if there are no passes

  HEADRACE_PORTABLE bool has_top_k() const { return top_k > 0; }
  HEADRACE_PORTABLE bool has_top_p() const { return top_p < 1; }
  HEADRACE_PORTABLE uint32_t deepest_by_min_p() const {
    return min_p_depths == 0 || min_p_depths > kDeepest ? kDeepest : min_p_depths - 1;
  }
};
static_assert(sizeof(SampleSettings) == kSampleSettingsWords * 4);

/// Settings with the number of passes that they need.
inline SampleSettings sample_settings(float temperature, uint32_t top_k, float top_p, uint64_t seed,
                                      float min_p = 0) {
  constexpr float kColdest = 1e-6F;  // below it a scaled logit could overflow, and the draw is greedy anyway
  if (temperature < kColdest || top_k == 1) return {};
  SampleSettings settings{.temperature = temperature, .top_k = top_k, .top_p = top_p, .seed = seed};
  const uint32_t filters = uint32_t{settings.has_top_k()} + uint32_t{settings.has_top_p()};
  if (min_p > 0) settings.min_p_depths = static_cast<uint32_t>(-std::log(min_p) * kDepthsPerNat) + 1;
  settings.passes = filters > 0 || min_p > 0 ? 2 + 2 * filters : 1;
  if (settings.has_top_k() && top_k <= kLongestShortlist) settings.passes = 2;
  return settings;
}

/// Settings that read no logit and draw nothing. The result is `token`.
constexpr SampleSettings no_draw(int32_t token = 0) { return {.passes = 0, .given = token}; }

enum class SamplePass : uint8_t {
  kLargest,
  kCountCoarse,
  kCountFine,
  kMassCoarse,
  kMassFine,
  kDraw,
  kShortlist
};

/// What pass number `pass` of `passes` does. The last one always draws.
HEADRACE_PORTABLE SamplePass sample_pass(const SampleSettings& settings, int32_t pass, int32_t passes) {
  if (pass == 1 && passes == 2 && settings.has_top_k()) return SamplePass::kShortlist;
  if (pass == passes - 1) return SamplePass::kDraw;
  if (pass == 0) return SamplePass::kLargest;
  if (pass <= 2 && settings.has_top_k()) return pass == 1 ? SamplePass::kCountCoarse : SamplePass::kCountFine;
  return pass % 2 == 1 ? SamplePass::kMassCoarse : SamplePass::kMassFine;
}

HEADRACE_PORTABLE uint32_t depth_of(float logit, float largest, float inverse_temperature) {
  return static_cast<uint32_t>(
      fmaxf(0, fminf((largest - logit) * inverse_temperature * kDepthsPerNat, kDeepest)));
}

/// A token's probability relative to the likeliest one's, in units of 2^-31.
HEADRACE_PORTABLE uint32_t mass_at(uint32_t depth) {
  return static_cast<uint32_t>(exp2f(31 - static_cast<float>(depth) * (1.44269504F / kDepthsPerNat)));
}

/// The weight that top-p must reach out of `total`. A filter keeps the least depth at which the running
/// sum of weights reaches its goal, or every depth if none does. Top-k's goal is k.
HEADRACE_PORTABLE uint64_t mass_goal(uint64_t total, float top_p) {
  return static_cast<uint64_t>(static_cast<double>(total) * top_p) + 1;
}

HEADRACE_PORTABLE uint64_t noise_key(uint64_t seed, int32_t position) {
  return mix(mix(seed) + static_cast<uint32_t>(position));
}

/// Uniform in (0, 1). The draws that win have it near zero, where it keeps all of its 32 bits.
HEADRACE_PORTABLE float noise_tail(uint64_t key, uint32_t token) {
  return (static_cast<float>(static_cast<uint32_t>(mix(key + token) >> 32)) + 0.5F) * 0x1p-32F;
}

/// At most -log(noise_tail).
HEADRACE_PORTABLE float gumbel_noise(uint64_t key, uint32_t token) {
  return -logf(-log1pf(-fminf(noise_tail(key, token), 0x1.fffffep-1F)));
}

/// Above gumbel_noise, by the tail's leading zeros. It spares the CPU nearly all of its logarithms.
inline float noise_bound(uint64_t key, uint32_t token) {
  constexpr float kAboveLog2 = 0.7F;
  return kAboveLog2 * static_cast<float>(std::countl_zero(static_cast<uint32_t>(mix(key + token) >> 32)) + 1);
}

struct Candidate {
  float score = -INFINITY;
  int32_t token = kNoToken;

  /// kNoToken with an infinite score stands for a logit that is not finite, and beats everything.
  HEADRACE_PORTABLE void take(const Candidate& other) {
    if (other.score > score || (other.score == score && other.token < token)) *this = other;
  }
};

/// The tokens of one depth, in a shortlist. Those at kDeepest are left out: they have no mass, and no noise
/// can lift them to the top.
struct alignas(16) Tie {
  uint32_t depth = 0, count = 0;
  Candidate best;

  HEADRACE_PORTABLE uint64_t mass() const { return uint64_t{count} * mass_at(depth); }
  HEADRACE_PORTABLE void take(const Tie& other) {
    count += other.count;
    best.take(other.best);
  }
};

}  // namespace headrace::ops
