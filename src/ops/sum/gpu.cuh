#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/sum/op.h"

namespace headrace::ops {

struct Sum::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Sum& uop) {
    for_each_cell(context, uop.rows, ceil_div(uop.cols, 4U), [&](uint32_t row, uint32_t four) {
      float4 total = context.view(uop.a).get4(row, 4 * four);
#pragma unroll
      for (uint32_t i = 1; i < kSumMaxTerms; ++i) {
        if (i >= uop.terms) break;
        const float4 term = context.view(uop.term(i)).get4(row, 4 * four);
        total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
      }
      context.view(uop.out).set4(row, 4 * four, total);
    });
    __syncwarp();
  }
};

}  // namespace headrace::ops
