#pragma once

#include <cstdint>

#include "isa/kernel.h"

namespace headrace::gpu {

/// The compile-time options of one interpreter kernel, which has no code for what they leave out.
template <uint32_t kStreamCount, bool kIsTraced, Tier kOwnTier = Tier::kDecode>
struct BuildFor {
  static constexpr uint32_t kStreams = kStreamCount;
  static constexpr bool kTraced = kIsTraced;
  static constexpr Tier kTier = kOwnTier;
  static constexpr bool kManyRows = kTier != Tier::kDecode, kWide = kTier == Tier::kWide;
};

}  // namespace headrace::gpu
