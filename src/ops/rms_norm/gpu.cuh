#pragma once

#include "isa/gpu_handler.cuh"

namespace headrace::ops {

/// A team of warps takes each group of each row.
struct RmsNormHandler {
  __device__ static constexpr bool handles(Opcode opcode) { return opcode == Opcode::kRmsNorm; }

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, Opcode /*opcode*/, const ComputeFields& uop) {
    const View out = context.view(uop.out), x = context.view(uop.a), weight = context.view(uop.b);
    auto* const warp_squares = context.view(uop.scratch).template as<float>();
    const uint32_t width = uop.depth, groups = width == uop.cols ? 1 : uop.cols / width,
                   items = uop.rows * groups;
    const Teams teams(Context::kWarps, items);
    const uint32_t rank = teams.rank_of(context.warp());
    const uint32_t first = 4 * (rank * kWarpSize + context.lane()), stride = 4 * teams.size() * kWarpSize;

    for (uint32_t done = 0; done < items; done += teams.count()) {
      const uint32_t item = done + teams.team_of(context.warp());
      const uint32_t row = groups == 1 ? item : item / groups, start = (item - row * groups) * width;
      const uint32_t end = item < items ? width : 0;

      float squares = 0;
#pragma unroll 2
      for (uint32_t col = first; col < end; col += stride)
        squares += sum_of_squares(x.get4(row, start + col), end - col);
      squares = lanes_sum(squares);
      if (teams.size() > 1) {  // then there is only this one round
        if (context.lane() == 0) warp_squares[context.warp()] = squares;
        context.sync();
        squares = 0;
#pragma unroll
        for (uint32_t warp = 0; warp < Context::kWarps; ++warp) {
          squares += teams.team_of(warp) == teams.team_of(context.warp()) ? warp_squares[warp] : 0;
        }
      }

      const float scale = rsqrtf(__fdividef(squares, static_cast<float>(width)) + uop.scalar);
#pragma unroll 2
      for (uint32_t col = first; col < end; col += stride) {
        const float4 v = x.get4(row, start + col), w = weight.get4(0, col);
        out.set4(row, start + col,
                 {v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w});
      }
    }
  }

 private:
  /// Of the first `count` of the four, which is at least one.
  __device__ static float sum_of_squares(float4 v, uint32_t count) {
    return v.x * v.x + (count > 1 ? v.y * v.y : 0) + (count > 2 ? v.z * v.z : 0) +
           (count > 3 ? v.w * v.w : 0);
  }
};

}  // namespace headrace::ops
