#pragma once

#include <cfloat>
#include <cstdint>

#include "ops/attention_rows/op.h"
#include "ops/gpu_panels.cuh"

namespace headrace::ops {

/// Keys are numbered from the step's first row, and the cached ones come just before the segment's first.
struct KeyRange {
  int32_t first = 0, last = 0;
};

/// A running softmax over blocks of keys, for a warp's 16 queries. A lane has a quarter of two of them.
template <uint32_t kHead>
class RowSoftmax {
 public:
  float scores[kBlockKeys / 2];
  ptx::Fragments weights[kBlockKeys / 16];
  float sums[kHead / 2] = {};

  /// A window of INT32_MAX is none.
  __device__ RowSoftmax(int32_t first_query, int32_t window, float scale, uint32_t lane)
      : first_query_(first_query), window_(window), scale_(scale * 1.44269504F), lane_(lane) {}

  /// Turns the scores of the keys from `start` on into their weights. The sums may be in use meanwhile.
  __device__ __forceinline__ void weigh(int32_t start, KeyRange range) {
    constexpr auto kLastQuery = static_cast<int32_t>(kWarpRows - 1), kKeys = static_cast<int32_t>(kBlockKeys);
    if (start < seen_by(first_query_ + kLastQuery, range).first ||
        start + kKeys > seen_by(first_query_, range).last)
      mask(start, range);
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      float largest = largest_[half];
      for_each_of(half, scores, [&](float score, int32_t /*key*/) { largest = fmaxf(largest, score); });
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      decay_[half] = ptx::exp2((largest_[half] - largest) * scale_);
      largest_[half] = largest;
      const float offset = -largest * scale_;
      total_[half] *= decay_[half];
      for_each_of(half, scores, [&](float& score, int32_t /*key*/) {
        score = ptx::exp2(fmaf(score, scale_, offset));
        total_[half] += score;
      });
    }
  }

  /// Called when no wgmma is using the sums. Prepares them and the weights for the product with the values.
  __device__ __forceinline__ void advance() {
#pragma unroll
    for (uint32_t i = 0; i < kBlockKeys / 4; ++i)
      weights[i / 4].at[i % 4] = ptx::pack(scores[2 * i], scores[2 * i + 1]);
    scale_sums(decay_);
    ptx::pin(sums);
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (float& total : total_) {
      total += __shfl_xor_sync(kAllLanes, total, 1);
      total = __fdividef(1, total + __shfl_xor_sync(kAllLanes, total, 2));
    }
    scale_sums(total_);
  }

 private:
  /// Finite, and so is its product with the scale. So a query that has seen no key yet has weights of zero.
  static constexpr float kLeastScore = -1e30F;

  /// Visits the lane's elements of its upper or its lower row, with their columns less the lane's first.
  template <uint32_t kCount, class Visit>
  __device__ __forceinline__ static void for_each_of(uint32_t half, float (&elements)[kCount], Visit visit) {
#pragma unroll
    for (uint32_t i = 0; i < kCount / 2; ++i)
      visit(elements[i / 2 * 4 + 2 * half + i % 2], static_cast<int32_t>(i / 2 * 8 + i % 2));
  }

  __device__ KeyRange seen_by(int32_t query, KeyRange range) const {
    return {max(range.first, query + 1 - window_), min(range.last, query + 1)};
  }

  __device__ __forceinline__ void mask(int32_t start, KeyRange range) {
    const int32_t own_start = start + static_cast<int32_t>(lane_ % 4 * 2);
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
      const KeyRange seen = seen_by(first_query_ + static_cast<int32_t>(lane_ / 4 + 8 * half), range);
      const int32_t first = seen.first - own_start, last = seen.last - own_start;
      for_each_of(half, scores,
                  [&](float& score, int32_t key) { score = key >= first && key < last ? score : -INFINITY; });
    }
  }

  __device__ __forceinline__ void scale_sums(const float (&factors)[2]) {
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half)
      for_each_of(half, sums, [&](float& sum, int32_t /*col*/) { sum *= factors[half]; });
  }

  int32_t first_query_, window_;
  float scale_;  // to base 2
  uint32_t lane_;
  float largest_[2] = {kLeastScore, kLeastScore}, decay_[2] = {};
  float total_[2] = {};  // of this lane's keys only
};

}  // namespace headrace::ops
