// Element types and integer helpers, for host and device code alike.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HEADRACE_PORTABLE __host__ __device__ __forceinline__
#else
#define HEADRACE_PORTABLE inline
#endif

namespace headrace {

/// kFp8 is E4M3, which only a KV cache and the values on their way into it have.
enum class DType : uint8_t { kBf16, kF32, kI32, kFp8 };

HEADRACE_PORTABLE constexpr uint32_t bytes_of(DType dtype) {
  return 0x1442U >> 4 * static_cast<uint32_t>(dtype) & 0xF;  // a digit for each type, from the right
}

constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kBf16: return "bf16";
    case DType::kF32: return "f32";
    case DType::kI32: return "i32";
    default: return "fp8";
  }
}

template <class T>
HEADRACE_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
HEADRACE_PORTABLE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// std::bit_cast, which device code lacks.
template <class To, class From>
HEADRACE_PORTABLE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

HEADRACE_PORTABLE float from_bf16(uint16_t bits) { return bits_as<float>(uint32_t{bits} << 16); }

/// Rounds to nearest even. Every NaN becomes 0x7FFF, as on the GPU.
HEADRACE_PORTABLE uint16_t to_bf16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

/// A 64-bit hash in which every input bit affects every output bit (the SplitMix64 finaliser).
HEADRACE_PORTABLE constexpr uint64_t mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
  return x ^ x >> 31;
}

}  // namespace headrace
