// The small number types that checkpoints store.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/pairs.h"

namespace headrace::formats {

enum class Number : uint8_t {
  kBf16,
  kF16,
  kF32,
  kE4m3,  // FP8
  kE8m0,  // a power of two, as MXFP4's scales are
  kE2m1,  // FP4
  kU4,
};

HEADRACE_PORTABLE constexpr uint32_t bits_of(Number type) {
  if (type == Number::kF32) return 32;
  if (type <= Number::kF16) return 16;
  return type <= Number::kE8m0 ? 8 : 4;
}

/// A float with a sign and no infinity. Its bits are those of a float32 with a smaller exponent.
template <uint32_t kExponentBits, uint32_t kMantissaBits, uint32_t kLargestCode>
struct Minifloat {
  static constexpr uint32_t kSign = 1 << (kExponentBits + kMantissaBits), kShift = 23 - kMantissaBits;
  /// The power of two by which its bits, read as a bf16 or a float32, fall short of its value.
  static constexpr uint32_t kShortfall = 128 - (1 << (kExponentBits - 1));

  HEADRACE_PORTABLE static float value(uint32_t code) {
    const uint32_t magnitude = code % kSign;
    auto size = bits_as<float>((magnitude << kShift) + (kShortfall << 23));
    if (magnitude >> kMantissaBits == 0) size = 2 * size - least_normal();
    if (magnitude > kLargestCode) size = NAN;
    return (code & kSign) != 0 ? -size : size;
  }

  /// Rounds to nearest even, and saturates.
  HEADRACE_PORTABLE static uint32_t code(float value) {
    const float size = fabsf(value);
    const bool is_subnormal = size < least_normal();
    const float step = least_normal() / (1 << kMantissaBits);
    const auto bits = bits_as<uint32_t>(size) - (kShortfall << 23);
    const uint32_t rounded = is_subnormal ? static_cast<uint32_t>(rintf(size / step))
                                          : (bits + (1 << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    return (rounded < kLargestCode ? rounded : kLargestCode) | (bits_as<uint32_t>(value) >> 31) * kSign;
  }

  HEADRACE_PORTABLE static float largest() { return value(kLargestCode); }

 private:
  HEADRACE_PORTABLE static float least_normal() { return bits_as<float>((kShortfall + 1) << 23); }
};

using E4m3 = Minifloat<4, 3, 0x7E>;
using E2m1 = Minifloat<2, 1, 0x7>;

/// The elements of DType::kFp8 are E4M3 with no scale.
HEADRACE_PORTABLE float from_fp8(uint8_t code) { return E4m3::value(code); }

/// Rounds to nearest even, and saturates at 448. Every NaN becomes 0x7F, as on the GPU.
HEADRACE_PORTABLE uint8_t to_fp8(float value) {
  return fabsf(value) <= INFINITY ? static_cast<uint8_t>(E4m3::code(value)) : 0x7F;
}

HEADRACE_PORTABLE float value_of(Number type, uint32_t bits) {
  switch (type) {
    case Number::kBf16: return from_bf16(bits);
    case Number::kF16: return from_f16(bits);
    case Number::kF32: return bits_as<float>(bits);
    case Number::kE4m3: return E4m3::value(bits);
    case Number::kE8m0: return bits == 0xFF ? NAN : bits_as<float>(bits == 0 ? 1U << 22 : bits << 23);
    case Number::kE2m1: return E2m1::value(bits);
    default: return static_cast<float>(bits);
  }
}

}  // namespace headrace::formats
