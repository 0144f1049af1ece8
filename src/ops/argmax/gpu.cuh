#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/argmax/op.h"
#include "ops/experts/rank.h"

namespace headrace::ops {

/// A warp takes a row, and its lanes the columns in turn. A lane past the end takes the last column again.
struct Argmax::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Argmax& uop) {
    const View out = context.view(uop.out), a = context.view(uop.a);
#pragma unroll 1
    for (uint32_t row = context.warp(); row < uop.rows; row += Context::kWarps) {
      uint32_t best = 0, first = 0, start = 0;
      if constexpr (Context::kManyRows) start = skim(context, a, row, uop.cols, best, first);
#pragma unroll 1
      for (; start < uop.cols; start += kWarpSize) {
        const uint32_t col = min(start + context.lane(), uop.cols - 1), rank = rank_of_logit(a.get(row, col));
        first = rank > best ? col : first;
        best = max(best, rank);
      }
      const bool has_largest = best == __reduce_max_sync(kAllLanes, best);
      first = __reduce_min_sync(kAllLanes, has_largest ? first : UINT32_MAX);
      if (context.lane() == 0) *out.as<uint32_t>(row) = first;
      __syncwarp();
    }
  }

 private:
  /// Takes as many whole rounds of 16 columns a lane as there are, and returns where they end. A lane finds
  /// its first round with the largest, and only then the column in it.
  template <class Context>
  __device__ __forceinline__ static uint32_t skim(Context& context, const View& a, uint32_t row,
                                                  uint32_t cols, uint32_t& best, uint32_t& first) {
    constexpr uint32_t kFours = 4, kStride = 4 * kWarpSize, kRound = kFours * kStride;
    if (cols < kRound) return 0;
    uint32_t start = 0, from = 4 * context.lane();
#pragma unroll 1
    for (; start + kRound <= cols; start += kRound) {
      const uint32_t own = start + 4 * context.lane();
      const auto largest_in = [&](View known, bool is_bf16) {
        known.is_bf16 = is_bf16;
        float largest = -INFINITY;
#pragma unroll
        for (uint32_t i = 0; i < kFours; ++i) {
          const float4 x = known.get4(row, own + i * kStride);
          largest = ptx::maximum(largest, ptx::maximum(ptx::maximum(x.x, x.y), ptx::maximum(x.z, x.w)));
        }
        return largest;
      };
      const uint32_t rank = rank_of_logit(a.is_bf16 ? largest_in(a, true) : largest_in(a, false));
      from = rank > best ? own : from;
      best = max(best, rank);
    }
#pragma unroll 1
    for (uint32_t i = kFours; i-- != 0;) {
      const uint32_t col = from + i * kStride;
      const float4 x = a.get4(row, col);
      const float all[]{x.x, x.y, x.z, x.w};
#pragma unroll
      for (uint32_t j = 4; j-- != 0;) first = rank_of_logit(all[j]) == best ? col + j : first;
    }
    return start;
  }
};

}  // namespace headrace::ops
