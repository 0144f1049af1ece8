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
      uint32_t best = 0, first = 0;
#pragma unroll 1
      for (uint32_t start = 0; start < uop.cols; start += kWarpSize) {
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
};

}  // namespace headrace::ops
