#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/merge/op.h"

namespace headrace::ops {

/// A thread takes each column. Parts are left out by selection, so that their loads overlap.
struct Merge::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Merge& uop) {
    const View out = context.view(uop.out), parts = context.view(uop.parts),
               owners = context.view(uop.owners);
    const auto is_own = [&](uint32_t part) { return *owners.as<uint32_t>(part) == uop.row; };
    const uint32_t head = uop.head;

#pragma unroll 1
    for (uint32_t col = context.thread(); col < uop.cols; col += Context::kThreads) {
      const uint32_t start = (head == 64 ? col / 64 : col / 128) * part_cols(head);
      float largest = -INFINITY, total = 0, sum = 0;
#pragma unroll 8
      for (uint32_t part = 0; part < uop.rows; ++part) {
        const float log_sum = parts.as<float>(part)[start + head];
        largest = fmaxf(largest, is_own(part) ? log_sum : -INFINITY);
      }
#pragma unroll 8
      for (uint32_t part = 0; part < uop.rows; ++part) {
        const float* const values = parts.as<float>(part) + start;
        const float weight = __expf(values[head] - largest), term = weight * values[col & (head - 1)];
        total += is_own(part) ? weight : 0;
        sum += is_own(part) ? term : 0;
      }
      out.set(0, col, __fdividef(sum, total));
    }
  }
};

}  // namespace headrace::ops
