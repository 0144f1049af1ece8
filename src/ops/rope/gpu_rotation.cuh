#pragma once

#include <cstdint>

#include "ops/rope/op.h"

namespace headrace::ops {

/// It says which product is rounded, so that all callers get the same bits.
__device__ __forceinline__ float2 turned(float2 pair, float cos, float sin) {
  return {fmaf(pair.x, cos, -__fmul_rn(pair.y, sin)), fmaf(pair.y, cos, __fmul_rn(pair.x, sin))};
}

/// The rotation by one angle. The hardware's sine is good only near zero, and sincosf needs a stack for large
/// angles. So whole turns are taken off first, with 2 pi split over two floats.
struct Rotation {
  float cos, sin;

  __device__ __forceinline__ Rotation(int32_t position, float frequency, const RopeScaling& scaling) {
    const float angle = __fmul_rn(static_cast<float>(position), frequency),
                turns = rintf(angle * 0.159154943F);
    const float rest = fmaf(turns, 1.74845560e-7F, fmaf(turns, -6.28318548F, angle));
    cos = __cosf(rest);
    sin = __sinf(rest);
    if (scaling.gain == 0) return;
    const float factor = scaling.of(position, frequency);
    cos *= factor;
    sin *= factor;
  }

  __device__ float2 of(float2 pair) const { return turned(pair, cos, sin); }
};

}  // namespace headrace::ops
