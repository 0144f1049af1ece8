#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/rope/gpu_rotation.cuh"
#include "ops/rope/op.h"

namespace headrace::ops {

/// For numbers below 2^20, which a core's arena cannot exceed. An integer division takes twice as long.
__device__ __forceinline__ uint32_t remainder_of(uint32_t number, uint32_t divisor) {
  return number - divisor * static_cast<uint32_t>(
                                __fdividef(static_cast<float>(number) + 0.5F, static_cast<float>(divisor)));
}

struct Rope::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Rope& uop) {
    if ((uop.scaling.gain != 0) | uop.by_row) [[unlikely]]
      return rotate(context, uop);
    // The usual case has a copy without those options, which is shorter.
    Rope plain = uop;
    plain.scaling = {};
    plain.by_row = false;
    rotate(context, plain);
  }

 private:
  template <class Context>
  __device__ __forceinline__ static void rotate(Context& context, const Rope& uop) {
    if constexpr (Context::kManyRows) {
      if (uop.adjacent && uop.cols >= Context::kThreads * 2 && 4 * Context::kThreads % uop.head == 0)
        return by_columns(context, uop);
    }
    by_pairs(context, uop);
  }

  template <class Context>
  __device__ __forceinline__ static View frequencies_of(Context& context, const Rope& uop) {
    View table = context.view(uop.frequencies);
    table.pitch = uop.by_row ? table.pitch : 0;
    return table;
  }

  /// A thread takes each pair.
  template <class Context>
  __device__ __forceinline__ static void by_pairs(Context& context, const Rope& uop) {
    const View out = context.view(uop.out), x = context.view(uop.x), positions = context.view(uop.positions);
    const View frequencies = frequencies_of(context, uop);
    const uint32_t half = uop.head / 2, partner = uop.adjacent ? 1 : half;
    for_each_cell(context, uop.rows, uop.cols / 2, [&](uint32_t row, uint32_t pair) {
      const uint32_t i = remainder_of(uop.phase / 2 + pair, half), col = 2 * pair - (uop.adjacent ? 0 : i);
      const float2 rotated = Rotation(*positions.as<int32_t>(row), frequencies.as<float>(row)[i], uop.scaling)
                                 .of({x.get(row, col), x.get(row, col + partner)});
      out.set(row, col, rotated.x);
      out.set(row, col + partner, rotated.y);
    });
  }

  /// For wide rows of adjacent pairs. A thread takes the same two pairs of several heads, which share their
  /// angles.
  template <class Context>
  __device__ __forceinline__ static void by_columns(Context& context, const Rope& uop) {
    constexpr uint32_t kStride = 4 * Context::kThreads;
    const View out = context.view(uop.out), x = context.view(uop.x), positions = context.view(uop.positions);
    const uint32_t first = 4 * context.thread();
    const View table = frequencies_of(context, uop);
#pragma unroll 1
    for (uint32_t row = 0; row < uop.rows; ++row) {
      const int32_t position = *positions.as<int32_t>(row);
      const float2 frequencies = table.as<float2>(row)[((uop.phase + first) & (uop.head - 1)) / 4];
      const Rotation left(position, frequencies.x, uop.scaling), right(position, frequencies.y, uop.scaling);
#pragma unroll 1
      for (uint32_t col = first; col < uop.cols; col += kStride) {
        const float4 four = x.get4(row, col);
        const float2 low = left.of({four.x, four.y}), high = right.of({four.z, four.w});
        out.set4(row, col, {low.x, low.y, high.x, high.y});
      }
      __syncwarp();
    }
  }
};

}  // namespace headrace::ops
