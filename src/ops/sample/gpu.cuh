#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/sample/rule.h"

namespace headrace::ops {

/// The passes of rule.h over one row of logits.
template <class Context>
class GpuSampler {
 public:
  __device__ __forceinline__ GpuSampler(Context& context, const ComputeFields& uop)
      : context_(context),
        scratch_(*context.view(uop.scratch).template as<Scratch>()),
        settings_(*context.view(uop.a).template as<SampleSettings>()),
        tokens_(uop.cols),
        inverse_temperature_(1 / settings_.temperature) {}

  __device__ __forceinline__ int32_t run(int32_t passes, int32_t position) {
    Best best;
#pragma unroll 1
    for (int32_t number = 0; number < passes; ++number) {
      const SamplePass pass = sample_pass(settings_, number, passes);
      if (pass == SamplePass::kLargest || (pass == SamplePass::kDraw && settings_.temperature == 0)) {
        best = best_of<true>([](uint32_t /*token*/, float logit) { return logit; });
        largest_ = best.score;
      } else if (pass == SamplePass::kDraw) {
        const uint64_t key = noise_key(settings_.seed, position);
        best = best_of<false>([&](uint32_t token, float logit) {
          const bool kept = depth_of(logit, largest_, inverse_temperature_) <= deepest_;
          return kept ? __fmul_rn(logit, inverse_temperature_) + gumbel_noise(key, token) : -INFINITY;
        });
      } else {
        narrow(pass);
      }
    }
    return best.token;
  }

 private:
  struct Best {
    float score = -INFINITY;
    int32_t token = kNoToken;

    /// kNoToken with an infinite score stands for a logit that is not finite, and beats everything.
    __device__ void take(const Best& other) {
      if (other.score > score || (other.score == score && other.token < token)) *this = other;
    }
  };

  struct Scratch {
    uint32_t low[kSampleBins], high[kSampleBins];  // of 64-bit sums, for which there is no fast atomic
    uint64_t warp_totals[kComputeWarps];
    Best warp_best[kComputeWarps];
    uint64_t weight_before;  // the chosen bin
    uint32_t bin;
  };
  static_assert(sizeof(Scratch) <= kSampleScratchBytes);

  /// Visits a thread's logits by rising token, and then some past the last token, which hold anything.
  /// Only a short `visit` is worth unrolling.
  template <bool kUnrolled, class Visit>
  __device__ __forceinline__ void for_each_logit(Visit visit) {
    constexpr uint32_t kRounds = kSampleTileCols / 4 / Context::kThreads;
    for (uint32_t start = 0; start < tokens_; start += kSampleTileCols) {
      const Tile tile = context_.next_tile();
#pragma unroll(kUnrolled ? kRounds : 1)
      for (uint32_t round = 0; round < kRounds; ++round) {
        const uint32_t granule = round * Context::kThreads + context_.thread(), token = start + 4 * granule;
        const float4 logits = *reinterpret_cast<const float4*>(tile.granule(granule));
        visit(token, logits.x);
        visit(token + 1, logits.y);
        visit(token + 2, logits.z);
        visit(token + 3, logits.w);
      }
      context_.release_tile();
    }
  }

  template <bool kUnrolled, class Score>
  __device__ __forceinline__ Best best_of(Score score_of) {
    Best best;
    float zero = 0;  // or NaN, after a logit that is not finite
    for_each_logit<kUnrolled>([&](uint32_t token, float logit) {
      // Selections rather than branches, which would cost several times the arithmetic.
      zero = fmaf(token < tokens_ ? logit : 0, 0, zero);
      const float any_score = score_of(token, logit), score = token < tokens_ ? any_score : -INFINITY;
      best.token = score > best.score ? static_cast<int32_t>(token) : best.token;
      best.score = fmaxf(score, best.score);
    });
    if (zero != 0) best = {INFINITY, kNoToken};
#pragma unroll
    for (uint32_t bit = 1; bit < kWarpSize; bit *= 2) {
      best.take({__shfl_xor_sync(kAllLanes, best.score, bit), __shfl_xor_sync(kAllLanes, best.token, bit)});
    }
    context_.sync();
    if (context_.lane() == 0) scratch_.warp_best[context_.warp()] = best;
    context_.sync();
#pragma unroll
    for (uint32_t warp = 0; warp < Context::kWarps; ++warp) best.take(scratch_.warp_best[warp]);
    return best;
  }

  /// Finds the upper or the lower bits of a filter's depth.
  __device__ __forceinline__ void narrow(SamplePass pass) {
    const bool by_mass = pass == SamplePass::kMassCoarse || pass == SamplePass::kMassFine;
    const bool coarse = pass == SamplePass::kCountCoarse || pass == SamplePass::kMassCoarse;
    context_.sync();
    for (uint32_t bin = context_.thread(); bin < kSampleBins; bin += Context::kThreads) {
      scratch_.low[bin] = scratch_.high[bin] = 0;
    }
    if (context_.thread() == 0) {
      scratch_.bin = kSampleBins - 1;
      scratch_.weight_before = 0;
    }
    context_.sync();

    // Tokens at kDeepest would all contend for one bin. Leaving them out changes nothing: they have no
    // mass, and a count that falls short keeps every depth.
    const uint32_t deepest = min(deepest_, kDeepest - 1);
    for_each_logit<false>([&](uint32_t token, float logit) {
      const uint32_t depth = depth_of(logit, largest_, inverse_temperature_);
      if (token >= tokens_ || depth > deepest || (!coarse && depth / kSampleBins != coarse_bin_)) return;
      const uint32_t bin = coarse ? depth / kSampleBins : depth % kSampleBins;
      const uint32_t weight = by_mass ? mass_at(depth) : 1;
      if (weight != 0 && atomicAdd(&scratch_.low[bin], weight) + weight < weight)
        atomicAdd(&scratch_.high[bin], 1);
    });
    context_.sync();

    find_bin([&](uint64_t total) {
      if (coarse) goal_ = by_mass ? mass_goal(total, settings_.top_p) : settings_.top_k;
      return goal_;
    });
    if (coarse) {
      coarse_bin_ = scratch_.bin;
      goal_ -= scratch_.weight_before;
    } else {
      deepest_ = min(deepest_, coarse_bin_ * kSampleBins + scratch_.bin);
    }
  }

  /// Notes the bin in which the running sum reaches goal_of(total), if there is one.
  template <class Goal>
  __device__ __forceinline__ void find_bin(Goal goal_of) {
    constexpr uint32_t kOwnBins = kSampleBins / Context::kThreads;
    const uint32_t first = context_.thread() * kOwnBins;
    const auto weight_of = [&](uint32_t bin) {
      return uint64_t{scratch_.high[bin]} << 32 | scratch_.low[bin];
    };

    uint64_t own = 0;
    for (uint32_t bin = first; bin < first + kOwnBins; ++bin) own += weight_of(bin);
    const uint64_t through = ptx::running_sum(own);
    if (context_.lane() == kWarpSize - 1) scratch_.warp_totals[context_.warp()] = through;
    context_.sync();

    uint64_t before = through - own, total = 0;
    for (uint32_t warp = 0; warp < Context::kWarps; ++warp) {
      total += scratch_.warp_totals[warp];
      if (warp < context_.warp()) before += scratch_.warp_totals[warp];
    }
    const uint64_t goal = goal_of(total);
    if (before < goal && goal <= before + own) {
      uint32_t bin = first;
      for (; before + weight_of(bin) < goal; ++bin) before += weight_of(bin);
      scratch_.bin = bin;
      scratch_.weight_before = before;
    }
    context_.sync();
  }

  Context& context_;
  Scratch& scratch_;
  SampleSettings settings_;
  uint32_t tokens_;
  float inverse_temperature_;
  float largest_ = 0;
  uint32_t deepest_ = kDeepest, coarse_bin_ = 0;
  uint64_t goal_ = 0;  // what the filter still has to reach within coarse_bin_
};

struct SampleHandler {
  __device__ static constexpr bool handles(Opcode opcode) { return opcode == Opcode::kSample; }

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, Opcode /*opcode*/, const ComputeFields& uop) {
    const int32_t position = *context.view(uop.b).template as<int32_t>();
    const int32_t token = GpuSampler<Context>(context, uop).run(context.reg(uop.last), position);
    if (context.thread() == 0) *context.view(uop.out).template as<int32_t>() = token;
  }
};

}  // namespace headrace::ops
