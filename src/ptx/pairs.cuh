// Instructions on words that hold two 16-bit floats, or four bytes.
#pragma once

#include <cstdint>

namespace headrace::ptx {

/// Each nibble of the selector picks one of the eight bytes of `a` and `b`. With the nibble's top bit set,
/// the byte is filled with the picked one's sign.
__device__ __forceinline__ uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
  return bytes;
}

/// a * b + c in bf16, rounded once. Subnormals are kept.
__device__ __forceinline__ uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

/// One half of a word, twice. The assembler folds this into the instruction that uses it.
__device__ __forceinline__ uint32_t repeat_half(uint32_t word, bool high) {
  uint32_t pair = 0;
  if (high) {  // NOLINT(bugprone-branch-clone): the assembly differs
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
        : "=r"(pair)
        : "r"(word));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(pair) : "r"(word));
  }
  return pair;
}

__device__ __forceinline__ float from_f16(uint16_t bits) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

}  // namespace headrace::ptx
