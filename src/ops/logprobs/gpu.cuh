#pragma once

#include <cfloat>

#include "isa/address.h"
#include "isa/gpu_handler.cuh"
#include "ops/logprobs/op.h"
#include "ops/sample/gpu_logits.cuh"

namespace headrace::ops {

/// One pass over a strip. Each thread sums its own logits, and each warp lists the likeliest of its own, one
/// in each lane.
template <class Context>
class GpuSummariser {
 public:
  __device__ __forceinline__ GpuSummariser(Context& context, const Logprobs& uop, uint32_t wanted,
                                           float ranked_logit)
      : context_(context),
        out_(*context.view(uop.out).template as<Summary>()),
        scratch_(*context.view(uop.scratch).template as<Scratch>()),
        token_(*context.view(uop.token).template as<uint32_t>()),
        wanted_(wanted),
        ranked_logit_(ranked_logit) {}

  /// The summary must be zero at first.
  __device__ __forceinline__ void run(uint32_t first, uint32_t count) {
#pragma unroll 1
    for (uint32_t done = 0; done < count; done += kSampleTileCols) {
      const Tile tile = context_.next_tile();
      const Logits logits(tile, first + done, count - done, context_.thread());
      add_up(logits);
      list(logits);
      const uint32_t col = token_ - (first + done);
      if (context_.thread() == 0 && col < min(count - done, kSampleTileCols))
        out_.token_logit = logit_in(tile, col);
      context_.release_tile();
    }
    share();
    join_sums();
    join_lists();
  }

 private:
  using Logits = OwnLogits<Context::kThreads>;

  struct Scratch {
    float4 sums[kComputeWarps];  // the largest logit, the sum and the count above
    Candidate lists[kComputeWarps][kWarpSize];
  };
  static_assert(sizeof(Scratch) <= kLogprobsScratchBytes && kMostLikeliest <= kWarpSize);

  __device__ static bool is_ahead(const Candidate& a, const Candidate& b) {
    return a.score > b.score || (a.score == b.score && a.token < b.token);
  }

  /// A thread that has only padding sums that, but its sum vanishes beside any real logit.
  __device__ __forceinline__ void add_up(const Logits& logits) {
    const float largest = fmaxf(largest_, logits.largest().score);
    float sum = logits.zero();
#pragma unroll
    for (uint32_t i = 0; i < Logits::kCount; ++i) {
      sum += __expf(logits[i] - largest);
      above_ += logits[i] > ranked_logit_ ? 1 : 0;
    }
    sum_ = sum_ * __expf(largest_ - largest) + sum;
    largest_ = largest;
  }

  __device__ __forceinline__ Candidate listed_in(uint32_t lane) const {
    return {ptx::from_lane(lane, listed_.score), ptx::from_lane(lane, listed_.token)};
  }

  /// A lane's tokens of this tile are above all that are listed so far, and so lose a tie with them.
  __device__ __forceinline__ void list(const Logits& logits) {
    const float bar = wanted_ == 0 ? INFINITY : listed_in(wanted_ - 1).score;
    logits.sift(
        [&](uint32_t /*token*/, float logit) { return logit > bar; },
        [&](bool live, uint32_t token, float logit) { insert(live, {logit, static_cast<int32_t>(token)}); });
  }

  /// For a whole warp. The entries behind a new one move up a lane.
  __device__ __forceinline__ void insert(bool live, const Candidate& own) {
    const Candidate last = listed_in(wanted_ - 1);
#pragma unroll 1
    for (uint32_t lanes = ptx::ballot(live && is_ahead(own, last)); lanes != 0; lanes &= lanes - 1) {
      const uint32_t lane = __ffs(static_cast<int>(lanes)) - 1;
      const Candidate added{ptx::from_lane(lane, own.score), ptx::from_lane(lane, own.token)};
      const Candidate before = listed_in(context_.lane() - 1);
      const bool is_first_behind = context_.lane() == 0 || !is_ahead(added, before);
      if (is_ahead(added, listed_)) listed_ = is_first_behind ? added : before;
      __syncwarp();
    }
  }

  __device__ __forceinline__ void share() {
    const float largest = lanes_max(largest_), sum = lanes_sum(sum_ * __expf(largest_ - largest));
    const auto above = static_cast<float>(__reduce_add_sync(kAllLanes, above_));
    if (context_.lane() == 0) scratch_.sums[context_.warp()] = {largest, sum, above, 0};
    scratch_.lists[context_.warp()][context_.lane()] = listed_;
    context_.sync();
  }

  __device__ __forceinline__ void join_sums() const {
    const bool has_warp = context_.lane() < Context::kWarps;
    const float4 own = scratch_.sums[context_.lane() % Context::kWarps];
    const float largest = lanes_max(own.x), sum = lanes_sum(has_warp ? own.y * __expf(own.x - largest) : 0);
    const float above = lanes_sum(has_warp ? own.z : 0);
    if (context_.thread() == 0) {
      out_.largest = largest;
      out_.sum = sum;
      out_.above = above;
    }
    __syncwarp();
  }

  /// An entry's place is the number of entries ahead of it.
  __device__ __forceinline__ void join_lists() const {
    uint32_t place = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < wanted_; ++i) {
#pragma unroll
      for (uint32_t warp = 0; warp < Context::kWarps; ++warp)
        place += is_ahead(scratch_.lists[warp][i], listed_) ? 1 : 0;
    }
    if (place < wanted_ && listed_.token != kNoToken)
      out_.likeliest[place] = {listed_.score, static_cast<float>(listed_.token)};
    __syncwarp();
  }

  Context& context_;
  Summary& out_;
  Scratch& scratch_;
  uint32_t token_, wanted_;
  float ranked_logit_;
  float largest_ = -FLT_MAX, sum_ = 0;
  uint32_t above_ = 0;
  Candidate listed_;
};

struct Logprobs::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Logprobs& uop) {
    const auto settings = *context.view(uop.settings).template as<LogprobsSettings>();
    if (context.thread() < kSummaryWords) context.view(uop.out).template as<float>()[context.thread()] = 0;
    __syncwarp();
    const float ranked_logit = take_ranked(context, uop, static_cast<uint32_t>(settings.ranked));
#pragma unroll 1
    for (int32_t passes = context.reg(uop.passes); passes > 0; --passes) {
      context.sync();
      GpuSummariser<Context>(context, uop, ptx::from_lane(0, settings.listed()), ranked_logit)
          .run(uop.col, uop.cols);
    }
  }

 private:
  /// The logit of the ranked token, or one that no other exceeds.
  template <class Context>
  __device__ __forceinline__ static float take_ranked(Context& context, const Logprobs& uop,
                                                      uint32_t ranked) {
    const PageRange tiles =
        tiles_between(context.reg(uop.first), context.reg(uop.last), ceil_div(uop.tokens, kSampleTileCols));
    float logit = INFINITY;
#pragma unroll 1
    for (uint32_t done = 0; done < tiles.count; ++done) {
      const Tile tile = context.next_tile();
      if (ranked < uop.tokens) logit = logit_in(tile, ranked % kSampleTileCols);
      context.release_tile();
    }
    return logit;
  }
};

}  // namespace headrace::ops
