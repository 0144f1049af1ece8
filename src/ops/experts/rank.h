#pragma once

#include <cstdint>

#include "isa/scalar.h"

namespace headrace::ops {

/// A number that orders a router's logits, with NaN above all. It is never zero.
HEADRACE_PORTABLE uint32_t rank_of_logit(float logit) {
  const auto bits = bits_as<uint32_t>(logit + 0.0F);  // which makes -0 the same as 0
  const uint32_t nan = 0 - ((0x7F800000 - (bits & 0x7FFFFFFF)) >> 31);
  return (bits ^ ((0 - (bits >> 31)) | 0x80000000)) | nan;
}

}  // namespace headrace::ops
