#pragma once

#include "isa/gpu_handler.cuh"

namespace headrace::ops {

__device__ __forceinline__ float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + __expf(-gate)) * up;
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
      const float first = a.get(row, col), second = b.get(row, col), gated = swiglu(first, second);
      // Selections rather than branches. An i32 passes through `copy` as a float with the same bits.
      const float plain = opcode == Opcode::kAdd ? first + second : first * second;
      const float result = opcode == Opcode::kSwiglu ? gated : plain;
      out.set(row, col, copies ? first : result);
    });
  }
};

}  // namespace headrace::ops
