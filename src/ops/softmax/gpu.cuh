#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/softmax/op.h"

namespace headrace::ops {

/// A team of warps takes each row, and reads it three times: for its largest, for its sum, and to write it.
struct Softmax::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Softmax& uop) {
    const View out = context.view(uop.out), a = context.view(uop.a);
    auto* const shared = context.view(uop.scratch).template as<float>();
    const Teams teams(Context::kWarps, uop.rows);
    const uint32_t team = teams.team_of(context.warp());
    const uint32_t first = 4 * (teams.rank_of(context.warp()) * kWarpSize + context.lane());

    // With teams of several warps there is only one round.
    const auto across_team = [&](float value, float* words, auto combine) {
      value = across_lanes(value, combine);
      if (teams.size() == 1) return value;
      if (context.lane() == 0) words[context.warp()] = value;
      context.sync();
      value = words[team * teams.size()];
#pragma unroll 1
      for (uint32_t rank = 1; rank < teams.size(); ++rank)
        value = combine(value, words[team * teams.size() + rank]);
      return value;
    };

#pragma unroll 1
    for (uint32_t done = 0; done < uop.rows; done += teams.count()) {
      const uint32_t row = done + team, end = row < uop.rows ? uop.cols : 0;
      // A lone warp on its scheduler needs several reads on their way.
      const auto for_each_four = [&](auto visit) {
        constexpr uint32_t kAtOnce = 4;
        const uint32_t stride = 4 * teams.size() * kWarpSize;
        uint32_t col = first;
#pragma unroll 1
        for (; col + (kAtOnce - 1) * stride + 4 <= end; col += kAtOnce * stride) {
          float4 fours[kAtOnce];
#pragma unroll
          for (uint32_t i = 0; i < kAtOnce; ++i) fours[i] = a.get4(row, col + i * stride);
#pragma unroll
          for (uint32_t i = 0; i < kAtOnce; ++i) visit(col + i * stride, fours[i]);
        }
#pragma unroll 1
        for (; col < end; col += stride) {
          const float4 x = a.get4(row, col);
          const auto within = [&](uint32_t i, float value) { return col + i < end ? value : -INFINITY; };
          visit(col, float4{x.x, within(1, x.y), within(2, x.z), within(3, x.w)});
        }
        __syncwarp();
      };

      float largest = -INFINITY, total = 0;
      for_each_four([&](uint32_t /*col*/, float4 x) {
        largest = fmaxf(largest, fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)));
      });
      largest = across_team(largest, shared, [](float x, float y) { return fmaxf(x, y); });
      const auto share = [&](float x) { return ptx::exp(x - largest); };
      for_each_four([&](uint32_t /*col*/, float4 x) {
        total += (share(x.x) + share(x.y)) + (share(x.z) + share(x.w));
      });
      const float scale =
          ptx::reciprocal(across_team(total, shared + kComputeWarps, [](float x, float y) { return x + y; }));
      for_each_four([&](uint32_t col, float4 x) {
        out.set4(row, col, {share(x.x) * scale, share(x.y) * scale, share(x.z) * scale, share(x.w) * scale});
      });
    }
  }
};

}  // namespace headrace::ops
