#pragma once

#include "ops/matvec/gpu_norm.cuh"

namespace headrace::ops {

/// The sums of two neighbouring outputs over the warps' shares, with the norm's scale. It can be made before
/// the operands have landed.
template <class Context>
class Totals {
 public:
  __device__ __forceinline__ Totals(const Context& context, const Matvec& uop, uint32_t row, uint32_t output)
      : uop_(uop),
        shares_(ptx::kept_shared(context.view(uop.scratch).template as<float2>() +
                                 ((output / 8 * uop.rows + row) * 8 + output % 8) / 2)),
        squares_(ptx::kept_shared(reinterpret_cast<const float4*>(squares_of(context, uop, row)))) {}

  /// Once all the warps have saved their shares.
  __device__ __forceinline__ float2 get() const {
    float squares = 0;
#pragma unroll
    for (uint32_t i = 0; i < Context::kWarps / 4; ++i) {
      const float4 four = uop_.normalises() ? squares_[i] : float4{};
      squares += (four.x + four.y) + (four.z + four.w);
    }
    float2 total = shares_[0];
#pragma unroll
    for (uint32_t warp = 1; warp < Context::kWarps; ++warp) {
      const float2 share = shares_[warp * (uop_.block / 2 * uop_.rows)];
      total = {total.x + share.x, total.y + share.y};
    }
    const float inverse_k = ptx::reciprocal(static_cast<float>(uop_.k));
    const float scale = uop_.normalises() ? ptx::inverse_sqrt(fmaf(squares, inverse_k, uop_.eps)) : 1;
    return {__fmul_rn(scale, total.x), __fmul_rn(scale, total.y)};
  }

 private:
  const Matvec& uop_;
  const float2* shares_;
  const float4* squares_;
};

}  // namespace headrace::ops
