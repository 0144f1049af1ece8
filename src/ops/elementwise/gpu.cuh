#pragma once

#include "isa/gpu_handler.cuh"

namespace headrace::ops {

__device__ __forceinline__ float swiglu(float gate, float up) {
  return gate * ptx::reciprocal(1 + ptx::exp(-gate)) * up;
}

struct ElementwiseHandler {
  __device__ static constexpr bool handles(Opcode opcode) {
    return opcode == Opcode::kCopy || opcode == Opcode::kAdd || opcode == Opcode::kMul ||
           opcode == Opcode::kSwiglu;
  }

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, Opcode opcode, const ComputeFields& uop) {
    const bool copies = opcode == Opcode::kCopy;
    const View out = context.view(uop.out), a = context.view(uop.a), b = context.view(copies ? uop.a : uop.b);
    for_each_cell(context, uop.rows, uop.cols, [&](uint32_t row, uint32_t col) {
      out.set(row, col, apply(opcode, a.get(row, col), b.get(row, col)));
    });
  }

 protected:
  /// Selections rather than branches. An i32 passes through `copy` as a float with the same bits.
  __device__ __forceinline__ static float apply(Opcode opcode, float first, float second) {
    const float gated = swiglu(first, second),
                plain = opcode == Opcode::kAdd ? first + second : first * second;
    const float result = opcode == Opcode::kSwiglu ? gated : plain;
    return opcode == Opcode::kCopy ? first : result;
  }
};

/// Four elements at a time, which takes longer to start and less long over many rows.
struct TallElementwiseHandler : ElementwiseHandler {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, Opcode opcode, const ComputeFields& uop) {
    const View out = context.view(uop.out), a = context.view(uop.a);
    const View b = context.view(opcode == Opcode::kCopy ? uop.a : uop.b);
    const auto map = [&](Opcode known) {
      for_each_cell(context, uop.rows, ceil_div(uop.cols, 4U), [&](uint32_t row, uint32_t four) {
        const float4 x = a.get4(row, 4 * four), y = b.get4(row, 4 * four);
        out.set4(
            row, 4 * four,
            {apply(known, x.x, y.x), apply(known, x.y, y.y), apply(known, x.z, y.z), apply(known, x.w, y.w)});
      });
    };
    if (opcode == Opcode::kAdd) {
      map(Opcode::kAdd);
    } else {
      map(opcode);
    }
  }
};

}  // namespace headrace::ops
