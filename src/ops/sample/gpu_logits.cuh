// How a stream's threads share a row of logits, and agree on the best of it.
#pragma once

#include <cfloat>

#include "isa/gpu_handler.cuh"
#include "ops/sample/rule.h"

namespace headrace::ops {

__device__ __forceinline__ float logit_in(Tile tile, uint32_t col) {
  return reinterpret_cast<const float*>(tile.granule(col / 4))[col % 4];
}

/// A thread's logits of one tile, by rising token. Those past the last token are the lowest float.
template <uint32_t kThreads>
class OwnLogits {
 public:
  static constexpr uint32_t kCount = kSampleTileCols / kThreads;

  /// `tokens` counts from `start`, the tile's first.
  __device__ __forceinline__ OwnLogits(Tile tile, uint32_t start, uint32_t tokens, uint32_t thread)
      : tile_(tile), start_(start), tokens_(tokens), thread_(thread) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += 4)
      *reinterpret_cast<float4*>(&logits_[i]) = *reinterpret_cast<const float4*>(tile.granule(col_of(i) / 4));
    if (tokens >= kSampleTileCols) return;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) logits_[i] = col_of(i) < tokens ? logits_[i] : -FLT_MAX;
  }

  /// `i` must be a constant.
  __device__ __forceinline__ float operator[](uint32_t i) const { return logits_[i]; }

  /// Zero, or NaN if a logit is not finite.
  __device__ __forceinline__ float zero() const {
    float sum = 0;
#pragma unroll
    for (const float logit : logits_) sum = fmaf(logit, 0, sum);
    return sum;
  }

  __device__ __forceinline__ Candidate largest() const {
    float most = logits_[0];
    uint32_t first = kCount - 1;
#pragma unroll
    for (const float logit : logits_) most = fmaxf(most, logit);
#pragma unroll
    for (uint32_t i = kCount - 1; i-- > 0;) first = logits_[i] == most ? i : first;
    return {most, static_cast<int32_t>(start_ + col_of(first))};
  }

  /// A quick `test(token, logit)` sees every logit, and a slow `act(live, token, logit)` those that pass.
  /// The whole warp calls `act` together, and `live` is false in a lane that has none left.
  template <class Test, class Act>
  __device__ __forceinline__ void sift(Test test, Act act) const {
    uint32_t passed = 0;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) passed |= test(start_ + col_of(i), logits_[i]) ? 1U << i : 0;
#pragma unroll 1
    for (; !ptx::all(passed == 0); passed &= passed - 1) {
      const uint32_t col = col_of((__ffs(static_cast<int>(passed)) - 1) % kCount);
      act(passed != 0 && col < tokens_, start_ + col, logit_in(tile_, col));
      __syncwarp();
    }
  }

 private:
  __device__ uint32_t col_of(uint32_t i) const { return i / 4 * 4 * kThreads + 4 * thread_ + i % 4; }

  Tile tile_;
  uint32_t start_, tokens_, thread_;
  alignas(16) float logits_[kCount];
};

/// The best of all threads' choices. `room` has one for each warp.
template <class Context>
__device__ __forceinline__ Candidate best_of_all(Context& context, Candidate best, Candidate* room) {
#pragma unroll 1
  for (int bit = 1; bit < static_cast<int>(kWarpSize); bit *= 2)
    best.take({__shfl_xor_sync(kAllLanes, best.score, bit), __shfl_xor_sync(kAllLanes, best.token, bit)});
  context.sync();
  if (context.lane() == 0) room[context.warp()] = best;
  context.sync();
#pragma unroll
  for (uint32_t warp = 0; warp < Context::kWarps; ++warp) best.take(room[warp]);
  return best;
}

}  // namespace headrace::ops
