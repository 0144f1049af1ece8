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

/// Rounds two floats to the f16 pair of one word. Beyond +-65,504 it saturates.
__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// Four E4M3 bytes as two f16 pairs, which hold them exactly.
__device__ __forceinline__ uint2 fp8_to_f16(uint32_t codes) {
  uint2 pairs{};
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

__device__ __forceinline__ float4 unpack_fp8(uint32_t codes) {
  const uint2 pairs = fp8_to_f16(codes);
  const auto half = [](uint32_t bits) { return from_f16(static_cast<uint16_t>(bits)); };
  return {half(pairs.x), half(pairs.x >> 16), half(pairs.y), half(pairs.y >> 16)};
}

/// Rounds to four E4M3 bytes. Beyond +-448 it saturates, and a NaN stays one.
__device__ __forceinline__ uint32_t pack_fp8(float4 values) {
  uint32_t codes = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return codes;
}

}  // namespace headrace::ptx
