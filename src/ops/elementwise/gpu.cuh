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
    const View out = context.view(uop.out), a = context.view(uop.a), b = context.view(uop.b);
    const Teams teams(Context::kThreads, uop.rows);
    for (uint32_t row = teams.team_of(context.thread()); row < uop.rows; row += teams.count()) {
#pragma unroll 1
      for (uint32_t col = teams.rank_of(context.thread()); col < uop.cols; col += teams.size()) {
        // An i32 passes through `copy` as a float with the same bits.
        const float first = a.get(row, col);
        out.set(row, col, opcode == Opcode::kCopy ? first : apply(opcode, first, b.get(row, col)));
      }
    }
  }

 private:
  __device__ static float apply(Opcode opcode, float a, float b) {
    if (opcode == Opcode::kAdd) return a + b;
    if (opcode == Opcode::kMul) return a * b;
    return swiglu(a, b);
  }
};

}  // namespace headrace::ops
