#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/elementwise/op.h"
#include "ptx/pairs.cuh"

namespace headrace::ops {

struct Elementwise::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Elementwise& uop) {
    const View out = context.view(uop.out), a = context.view(uop.a);
    const View b = context.view(uop.variant == kCopy ? uop.a : uop.b);
    if (uop.has_fp8()) [[unlikely]] {
      convert(context, uop, out, a);
    } else if (uop.activation != Activation::kSilu) [[unlikely]] {
      for_each_cell(context, uop.rows, uop.cols, [&](uint32_t row, uint32_t col) {
        out.set(row, col, activate(uop.activation, a.get(row, col), b.get(row, col)));
      });
    } else if constexpr (Context::kManyRows) {
      // Four elements at a time, which takes longer to start and less long over many rows.
      const auto map = [&](Variant known) {
        for_each_cell(context, uop.rows, ceil_div(uop.cols, 4U), [&](uint32_t row, uint32_t four) {
          const float4 x = a.get4(row, 4 * four), y = b.get4(row, 4 * four);
          out.set4(row, 4 * four,
                   {of(known, x.x, y.x), of(known, x.y, y.y), of(known, x.z, y.z), of(known, x.w, y.w)});
        });
      };
      if ((uop.variant == kAdd || uop.variant == kMul) && out.is_bf16 && a.is_bf16 && b.is_bf16) {
        map_pairs(context, uop, out, a, b);
      } else {
        uop.variant == kAdd ? map(kAdd) : map(uop.variant);
      }
    } else {
      for_each_cell(context, uop.rows, uop.cols, [&](uint32_t row, uint32_t col) {
        out.set(row, col, of(uop.variant, a.get(row, col), b.get(row, col)));
      });
    }
  }

 private:
  /// A sum or a product of two bf16 is the same whether or not it is rounded to float32 first. A thread keeps
  /// to its columns, and takes four rows at a time.
  template <class Context>
  __device__ __forceinline__ static void map_pairs(Context& context, const Elementwise& uop, const View& out,
                                                   const View& a, const View& b) {
    constexpr uint32_t kRows = 4, kOnes = 0x3F803F80, kMinusZeros = 0x80008000;
    const auto of = [adds = uop.variant == kAdd](uint32_t x, uint32_t y) {
      return ptx::pair_fma(x, adds ? kOnes : y, adds ? y : kMinusZeros);
    };
    const auto granules = ceil_div<uint32_t>(uop.cols, 8);
    for_each_cell(context, ceil_div<uint32_t>(uop.rows, kRows), granules,
                  [&](uint32_t band, uint32_t granule) {
                    const auto row = [&](uint32_t i) { return min(band * kRows + i, uop.rows - 1U); };
                    uint4 results[kRows];
#pragma unroll
                    for (uint32_t i = 0; i < kRows; ++i) {
                      const uint4 x = a.as<uint4>(row(i))[granule], y = b.as<uint4>(row(i))[granule];
                      results[i] = {of(x.x, y.x), of(x.y, y.y), of(x.z, y.z), of(x.w, y.w)};
                    }
#pragma unroll
                    for (uint32_t i = 0; i < kRows; ++i) out.as<uint4>(row(i))[granule] = results[i];
                  });
  }

  template <class Context>
  __device__ __forceinline__ static void convert(Context& context, const Elementwise& uop, const View& out,
                                                 const View& a) {
    const bool widens = uop.a.dtype() == DType::kFp8, narrows = uop.out.dtype() == DType::kFp8;
    for_each_cell(context, uop.rows, ceil_div(uop.cols, 4U), [&](uint32_t row, uint32_t four) {
      const uint32_t codes = widens ? a.as<uint32_t>(row)[four] : ptx::pack_fp8(a.get4(row, 4 * four));
      if (narrows) {
        out.as<uint32_t>(row)[four] = codes;
      } else {
        out.set4(row, 4 * four, ptx::unpack_fp8(codes));
      }
    });
  }

  /// Selections rather than branches. An i32 passes through `copy` as a float with the same bits.
  __device__ __forceinline__ static float of(Variant variant, float first, float second) {
    const float gated = activate(Activation::kSilu, first, second),
                plain = variant == kAdd ? first + second : first * second;
    const float result = variant == kSwiglu ? gated : plain;
    return variant == kCopy ? first : result;
  }
};

}  // namespace headrace::ops
