// Warp-wide matrix instructions on bf16. A *fragment* is an 8 x 8 matrix, of which lane l holds row l / 4,
// columns 2 * (l % 4) and the next.
#pragma once

#include <cstdint>
#include <numbers>

#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

namespace headrace::ptx {

struct Fragments {
  uint32_t at[4];
};

/// Lane l gives the address, in shared memory, of row l % 8 of fragment l / 8.
__device__ __forceinline__ Fragments load_fragments(const void* row) {
  Fragments f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

__device__ __forceinline__ void store_fragments(void* row, const Fragments& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
               : "memory");
}

__device__ __forceinline__ Fragments load_transposed_fragments(const void* row) {
  Fragments f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

__device__ __forceinline__ void store_transposed_fragments(void* row, const Fragments& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
      : "memory");
}

__device__ __forceinline__ uint32_t transpose(uint32_t fragment) {
  uint32_t result = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(fragment));
  return result;
}

/// c [16, 8] += a [16, 16] times the transpose of b [8, 16]. a's fragments go down and then across.
/// c.x and c.y are laid out as a fragment of the top 8 rows, c.z and c.w of the bottom 8.
__device__ __forceinline__ void mma(float4& c, const Fragments& a, uint32_t b_left, uint32_t b_right) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_left), "r"(b_right));
}

/// Likewise on f16.
__device__ __forceinline__ void mma_f16(float4& c, const Fragments& a, uint32_t b_left, uint32_t b_right) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b_left), "r"(b_right));
}

/// Rounds two floats to the bf16 pair of one word.
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// One instruction, since it flushes what is too small to zero.
__device__ __forceinline__ float exp2(float x) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float exp(float x) { return exp2(x * std::numbers::log2e_v<float>); }

/// Like exp2(), one instruction.
__device__ __forceinline__ float reciprocal(float x) {
  float inverse = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

/// Like exp2(), one instruction.
__device__ __forceinline__ float inverse_sqrt(float x) {
  float inverse = 0;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

/// Like exp2(), one instruction. It is right to 11 bits.
__device__ __forceinline__ float tanh(float x) {
  float result = 0;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Right to 19 bits.
__device__ __forceinline__ double reciprocal(double x) {
  double inverse = 0;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(x));
  return inverse;
}

/// Within two units in the last place over the whole range, and with no slow path.
__device__ __forceinline__ float sqrt(float x) {
  float root = 0;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

/// Likewise.
__device__ __forceinline__ float divide(float a, float b) {
  float quotient = 0;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

/// These give NaN if either is.
__device__ __forceinline__ float maximum(float a, float b) {
  float larger = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ __forceinline__ float minimum(float a, float b) {
  float smaller = 0;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}

__device__ __forceinline__ float2 unpack(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

}  // namespace headrace::ptx
