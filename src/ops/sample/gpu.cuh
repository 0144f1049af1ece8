#pragma once

#include "ops/sample/gpu_logits.cuh"
#include "ops/sample/gpu_shortlist.cuh"
#include "ops/sample/op.h"

namespace headrace::ops {

/// The passes of rule.h over one row of logits.
template <class Context>
class GpuSampler {
 public:
  __device__ __forceinline__ GpuSampler(Context& context, const Sample& uop)
      : context_(context),
        scratch_(*context.view(uop.scratch).template as<Scratch>()),
        settings_(*context.view(uop.settings).template as<SampleSettings>()),
        tokens_(uop.cols),
        inverse_temperature_(1 / settings_.temperature) {}

  __device__ __forceinline__ int32_t run(int32_t passes, int32_t position) {
    key_ = noise_key(settings_.seed, position);
    Candidate best{.token = settings_.given};
#pragma unroll 1
    for (int32_t number = 0; number < passes; ++number) {
      const SamplePass pass = sample_pass(settings_, number, passes);
      if (pass == SamplePass::kLargest || (pass == SamplePass::kDraw && settings_.temperature == 0)) {
        best = find_largest();
      } else if (pass == SamplePass::kDraw) {
        best = draw();
      } else if (pass == SamplePass::kShortlist) {
        best = draw_from_shortlist();
      } else {
        narrow(pass);
        continue;
      }
      best = best_of_all(context_, zero_ == 0 ? best : Candidate{INFINITY, kNoToken}, scratch_.warp_best);
      largest_ = best.score;
    }
    return best.token;
  }

 private:
  using Logits = OwnLogits<Context::kThreads>;

  struct Scratch {
    union {
      struct {
        uint32_t low[kSampleBins], high[kSampleBins];  // of 64-bit sums, for which there is no fast atomic
        uint64_t warp_totals[kComputeWarps];
      };
      typename GpuShortlist<Context>::Room shortlist;
    };
    Candidate warp_best[kComputeWarps];
    uint64_t weight_before;  // the chosen bin
    uint32_t bin;
  };
  static_assert(sizeof(Scratch) <= kSampleScratchBytes);

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) {
#pragma unroll 1
    for (uint32_t start = 0; start < tokens_; start += kSampleTileCols) {
      visit(Logits(context_.next_tile(), start, tokens_ - start, context_.thread()));
      context_.release_tile();
    }
  }

  __device__ uint32_t depth_at(float logit) const { return depth_of(logit, largest_, inverse_temperature_); }
  __device__ float logit_at(float depth) const {
    return largest_ - depth * (settings_.temperature / kDepthsPerNat);
  }
  /// Limits, a little wide of the mark, on the logits that have a depth.
  __device__ float floor_of(uint32_t depth) const { return logit_at(1.001F * static_cast<float>(depth + 1)); }
  __device__ float ceiling_of(uint32_t depth) const { return logit_at(0.999F * static_cast<float>(depth)); }

  __device__ Candidate scored(uint32_t token, float logit) const {
    return {__fmul_rn(logit, inverse_temperature_) + gumbel_noise(key_, token), static_cast<int32_t>(token)};
  }

  __device__ __forceinline__ Candidate find_largest() {
    Candidate best;
    for_each_tile([&](const Logits& logits) {
      zero_ += logits.zero();
      const Candidate own = logits.largest();
      best = own.score > best.score ? own : best;
    });
    own_largest_ = best.score;
    return best;
  }

  /// The noise takes two logarithms, so it is worked out only for a token that might beat the warp's best.
  __device__ __forceinline__ Candidate draw() {
    deepest_ = min(deepest_, settings_.deepest_by_min_p());
    const float floor = deepest_ < kDeepest ? floor_of(deepest_) : -INFINITY;
    Candidate best;
    for_each_tile([&](const Logits& logits) {
      zero_ += logits.zero();
      const float bar = lanes_max(best.score);
      logits.sift(
          [&](uint32_t token, float logit) {
            const bool might =
                noise_tail(key_, token) < 1.01F * __expf(__fmul_rn(logit, inverse_temperature_) - bar);
            return might && logit >= floor;
          },
          [&](bool live, uint32_t token, float logit) {
            if (live && depth_at(logit) <= deepest_) best.take(scored(token, logit));
          });
    });
    return best;
  }

  __device__ __forceinline__ Candidate draw_from_shortlist() {
    GpuShortlist<Context> list(context_, scratch_.shortlist, settings_.top_k);
    const uint32_t bound = min(list.bound(depth_at(own_largest_)), kDeepest - 1);
    const float floor = floor_of(bound);
    for_each_tile([&](const Logits& logits) {
      logits.sift([&](uint32_t /*token*/, float logit) { return logit >= floor; },
                  [&](bool live, uint32_t token, float logit) {
                    list.add(live && depth_at(logit) <= bound, {depth_at(logit), 1, scored(token, logit)});
                  });
    });
    return list.own_best(settings_);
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
    const uint32_t last = min(deepest_, kDeepest - 1);
    coarse ? fill_coarse_bins(last, by_mass) : fill_fine_bins(last, by_mass);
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

  /// Nearly every token may count here, so there is no sifting. A batch of atomics is under way before the
  /// first of their results is needed. A token that does not count adds zero to a bin that its lane has to
  /// itself.
  __device__ __forceinline__ void fill_coarse_bins(uint32_t last, bool by_mass) {
    constexpr uint32_t kBatch = 8;
    for_each_tile([&](const Logits& logits) {
#pragma unroll
      for (uint32_t done = 0; done < Logits::kCount; done += kBatch) {
        uint32_t bins[kBatch], weights[kBatch], before[kBatch];
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) {
          const uint32_t depth = depth_at(logits[done + i]), mass = mass_at(depth);
          // NOLINTNEXTLINE(readability-avoid-nested-conditional-operator)
          weights[i] = depth > last ? 0 : (by_mass ? mass : 1);
          bins[i] = weights[i] == 0 ? context_.lane() : depth / kSampleBins;
        }
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) before[i] = atomicAdd(&scratch_.low[bins[i]], weights[i]);
#pragma unroll
        for (uint32_t i = 0; i < kBatch; ++i) carry(bins[i], before[i], weights[i]);
        __syncwarp();
      }
    });
  }

  __device__ __forceinline__ void fill_fine_bins(uint32_t deepest, bool by_mass) {
    const uint32_t first = coarse_bin_ * kSampleBins, last = min(deepest, first + kSampleBins - 1);
    const float floor = floor_of(last), ceiling = ceiling_of(first);
    for_each_tile([&](const Logits& logits) {
      logits.sift([&](uint32_t /*token*/, float logit) { return logit >= floor && logit <= ceiling; },
                  [&](bool live, uint32_t /*token*/, float logit) {
                    const uint32_t depth = depth_at(logit);
                    if (!live || depth < first || depth > last) return;
                    const uint32_t bin = depth % kSampleBins, weight = by_mass ? mass_at(depth) : 1;
                    if (weight != 0) carry(bin, atomicAdd(&scratch_.low[bin], weight), weight);
                  });
    });
  }

  __device__ __forceinline__ void carry(uint32_t bin, uint32_t low_before, uint32_t weight) {
    if (low_before + weight < weight) atomicAdd(&scratch_.high[bin], 1);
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
  uint64_t key_ = 0;
  float zero_ = 0;  // or NaN, after a logit that is not finite
  float largest_ = 0, own_largest_ = 0;
  uint32_t deepest_ = kDeepest, coarse_bin_ = 0;
  uint64_t goal_ = 0;  // what the filter still has to reach within coarse_bin_
};

struct Sample::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Sample& uop) {
    const int32_t position = *context.view(uop.position).template as<int32_t>();
    const int32_t token = GpuSampler<Context>(context, uop).run(context.reg(uop.passes), position);
    if (context.thread() == 0) *context.view(uop.out).template as<int32_t>() = token;
  }
};

}  // namespace headrace::ops
