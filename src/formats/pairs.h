// The instructions of ptx/pairs.cuh, for host and device code alike. So the host can run, and test, the very
// code with which a GPU widens its weights.
#pragma once

#include <cmath>
#include <cstdint>

#include "isa/scalar.h"

#ifdef __CUDACC__
#include "ptx/pairs.cuh"
#endif

#if defined(__CUDA_ARCH__)
#define HEADRACE_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__)
#define HEADRACE_UNROLLED
#else
#define HEADRACE_UNROLLED _Pragma("GCC unroll 64")
#endif

namespace headrace::formats {

#ifdef __CUDA_ARCH__

using ptx::from_f16, ptx::pair_fma, ptx::permute, ptx::repeat_half;

#else

inline uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t bytes = 0;
  for (uint32_t i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = (uint64_t{b} << 32 | a) >> 8 * (selector & 7) & 0xFF;
    bytes |= ((selector & 8) == 0 ? byte : (byte >> 7) * 0xFF) << 8 * i;
  }
  return bytes;
}

/// Exact only where the result fits float32 before it is rounded, as it does for every use here.
inline uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](uint32_t shift) -> uint32_t {
    return to_bf16(from_bf16(a >> shift) * from_bf16(b >> shift) + from_bf16(c >> shift));
  };
  return half(0) | half(16) << 16;
}

inline uint32_t repeat_half(uint32_t word, bool high) {
  return (high ? word >> 16 : word & 0xFFFF) * 0x10001;
}

inline float from_f16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16, magnitude = (bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00) == 0x7C00) return bits_as<float>(sign | 0x7F800000 | magnitude);
  return bits_as<float>(sign | magnitude) * 0x1p112F;
}

#endif

/// Adding -0 changes nothing, not even the sign of a zero.
HEADRACE_PORTABLE uint32_t pair_product(uint32_t a, uint32_t b) { return pair_fma(a, b, 0x80008000); }

/// 2 to that power, twice.
HEADRACE_PORTABLE constexpr uint32_t pair_of_power(uint32_t power) { return ((127 + power) << 7) * 0x10001; }

}  // namespace headrace::formats
