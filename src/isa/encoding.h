// The ways in which a tensor of weights can be stored. formats/ says what the bytes mean.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "isa/scalar.h"

namespace headrace {

/// Every encoding but kRows is *packed*: it cuts a matrix into *atoms* of 8 rows and 64 columns. An atom has
/// a fixed size and holds its own scales, so any tile of whole atoms can be moved as opaque bytes. Atoms lie
/// row-major, and a row of them is a *band*.
enum class Encoding : uint8_t { kRows, kBf12, kF16, kFp8, kInt4, kInt4G32, kMxfp4, kNvfp4 };

constexpr uint32_t kAtomRows = 8, kAtomCols = 64;

struct EncodingInfo {
  std::string_view name;
  uint32_t atom_bytes;  // of kRows, as bf16
};

constexpr auto kEncodings = std::to_array<EncodingInfo>({{"rows", 1024},
                                                         {"bf12", 784},
                                                         {"f16", 1024},
                                                         {"fp8", 528},
                                                         {"int4", 288},
                                                         {"int4g32", 320},
                                                         {"mxfp4", 288},
                                                         {"nvfp4", 320}});

constexpr std::string_view name_of(Encoding encoding) {
  return kEncodings[static_cast<size_t>(encoding)].name;
}
constexpr uint32_t atom_bytes(Encoding encoding) {
  return kEncodings[static_cast<size_t>(encoding)].atom_bytes;
}

HEADRACE_PORTABLE constexpr bool is_packed(Encoding encoding) { return encoding != Encoding::kRows; }

/// Programs are planned as if losslessly packed weights were row-major. So they get the same cuts along K,
/// and give the same bits.
constexpr Encoding as_planned(Encoding encoding) {
  return encoding == Encoding::kBf12 ? Encoding::kRows : encoding;
}

}  // namespace headrace
