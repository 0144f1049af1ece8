#pragma once

#include "isa/gpu_handler.cuh"

namespace headrace::ops {

/// A team of warps takes each row, a warp each of its heads, and a lane each pair.
struct RopeHandler {
  __device__ static constexpr bool handles(Opcode opcode) { return opcode == Opcode::kRope; }

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, Opcode /*opcode*/, const ComputeFields& uop) {
    const View out = context.view(uop.out), x = context.view(uop.a), positions = context.view(uop.b);
    const float* const frequencies = context.view(uop.c).template as<float>();
    const uint32_t head = uop.depth, half = head / 2;
    const Teams teams(Context::kWarps, uop.rows);

    for (uint32_t row = teams.team_of(context.warp()); row < uop.rows; row += teams.count()) {
      const auto position = static_cast<float>(*positions.as<int32_t>(row));
#pragma unroll 1
      for (uint32_t i = context.lane(); i < half; i += kWarpSize) {
        const auto [cos, sin] = rotation(__fmul_rn(position, frequencies[i]));
#pragma unroll 1
        for (uint32_t col = teams.rank_of(context.warp()) * head + i; col < uop.cols;
             col += teams.size() * head) {
          const float low = x.get(row, col), high = x.get(row, col + half);
          out.set(row, col, low * cos - high * sin);
          out.set(row, col + half, high * cos + low * sin);
        }
      }
    }
  }

 private:
  /// The hardware's sine is good only near zero, and sincosf needs a stack for large angles. So whole
  /// turns are taken off first, with 2 pi split over two floats.
  __device__ static float2 rotation(float angle) {
    const float turns = rintf(angle * 0.159154943F);
    const float rest = fmaf(turns, 1.74845560e-7F, fmaf(turns, -6.28318548F, angle));
    return {__cosf(rest), __sinf(rest)};
  }
};

}  // namespace headrace::ops
