// The norm that a matvec may apply to x, on its way from shared memory to the tensor cores.
#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/matvec/op.h"

namespace headrace::ops {

/// The sums of squares of x, as [row][warp] at the end of the scratch.
template <class Context>
__device__ __forceinline__ float* squares_of(const Context& context, const Matvec& uop, uint32_t row) {
  return context.view(uop.scratch).template as<float>() + kComputeWarps * (uop.rows * uop.block + row);
}

/// What a warp does to its quads of 8 rows of x, in one column of tiles.
class NormShare {
 public:
  __device__ explicit NormShare(const Matvec& uop) : own_bits_(uop.plus_one ? ~0U : 0) {}

  /// `weights` has the same columns as `x`, in every row. The tensor cores multiply x by its own transpose,
  /// half of the columns at a time, and so the squares' sums are on the diagonal.
  __device__ __forceinline__ void apply(ptx::Fragments& x, const ptx::Fragments& weights, bool counts) {
#pragma unroll
    for (uint32_t& pair : x.at) pair = counts ? pair : 0;
    ptx::mma(top_, x, x.at[0], x.at[2]);
    ptx::mma(bottom_, x, x.at[1], x.at[3]);
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) x.at[i] = ptx::pair_fma(x.at[i], weights.at[i], x.at[i] & own_bits_);
  }

  /// With `adds`, those of earlier columns are there.
  template <class Context>
  __device__ __forceinline__ void save(const Context& context, const Matvec& uop, uint32_t first_row,
                                       bool adds) const {
    const uint32_t row = context.lane() / 4;
    float& total = squares_of(context, uop, first_row + row)[context.warp()];
    if (context.lane() % 4 == row / 2 && first_row + row < uop.rows)
      total = (adds ? total : 0) + (row % 2 == 0 ? top_.x + bottom_.z : top_.y + bottom_.w);
    __syncwarp();
  }

 private:
  uint32_t own_bits_;  // of x, which are added to its product with the weights
  float4 top_{}, bottom_{};
};

}  // namespace headrace::ops
