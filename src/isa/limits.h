// The sizes of a valid program. Within them, a row's size in bytes and its index fit 31 bits, and a
// tensor's bytes fit 57.
#pragma once

#include <cstdint>

#include "isa/uop.h"

namespace headrace {

constexpr uint32_t kMaxTextBytes = 256 << 20;
constexpr uint32_t kMaxNameLength = 255;
constexpr uint32_t kMaxCores = 4096;
constexpr uint32_t kMaxUops = 1 << 22;  // of all cores together
constexpr uint32_t kMaxIds = kNone;     // tensors, and likewise dependencies

constexpr uint32_t kMaxCols = 1 << 24;
constexpr uint32_t kMaxRows = INT32_MAX;  // of all copies and planes together
constexpr uint32_t kMaxPlanes = 1 << 16;
constexpr uint32_t kMaxSignals = 1 << 24;
constexpr uint32_t kMaxTileRows = 256;  // the tallest box of a tensor copy

constexpr uint32_t kMaxArenaBytes = Place::kMaxOffset + kGranuleBytes;
constexpr uint32_t kMaxSlotBytes = 1 << 20;
constexpr uint32_t kSlotAlignment = 1024;  // the period of the 128-byte swizzle

}  // namespace headrace
