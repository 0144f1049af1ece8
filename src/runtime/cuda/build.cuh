#pragma once

#include <cstdint>

namespace headrace::gpu {

/// The compile-time options of one interpreter kernel, which has no code for what they leave out.
template <uint32_t kStreamCount, bool kIsTraced, bool kIsWide = false>
struct BuildFor {
  static constexpr uint32_t kStreams = kStreamCount;
  static constexpr bool kTraced = kIsTraced;
  static constexpr bool kWide = kIsWide;  // it runs the programs of is_wide()
};

}  // namespace headrace::gpu
