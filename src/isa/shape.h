#pragma once

#include <compare>
#include <cstdint>

#include "isa/scalar.h"

namespace headrace {

struct Shape {
  DType dtype = DType::kBf16;
  uint32_t rows = 0, cols = 0;

  /// With more rows than a decode step has, the time to move a result counts for more than its latency.
  bool is_tall() const { return rows > 64; }

  bool operator==(const Shape&) const = default;
};

struct Region {
  uint32_t row = 0, rows = 0, col = 0, cols = 0;

  auto operator<=>(const Region&) const = default;
};

}  // namespace headrace
