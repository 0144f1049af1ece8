// The element type fp8, which is E4M3 with no scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/numbers.h"

namespace headrace::ops {

inline float from_fp8(uint8_t code) { return formats::E4m3::value(code); }

/// Rounds to nearest even, and saturates at 448. Every NaN becomes 0x7F, as on the GPU.
inline uint8_t to_fp8(float value) {
  return std::isnan(value) ? 0x7F : static_cast<uint8_t>(formats::E4m3::code(value));
}

}  // namespace headrace::ops
