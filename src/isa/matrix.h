#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/scalar.h"

namespace headrace {

/// A dense view for the sequential evaluator. Every element is a float; an i32 is kept in one's bits.
struct Matrix {
  float* data = nullptr;
  uint32_t rows = 0, cols = 0;

  float& operator()(uint32_t row, uint32_t col) const { return data[size_t{row} * cols + col]; }

  /// Sets each element to `of(row, col)`.
  void fill(auto of) const {
    for (uint32_t row = 0; row < rows; ++row) {
      for (uint32_t col = 0; col < cols; ++col) (*this)(row, col) = static_cast<float>(of(row, col));
    }
  }

  int32_t integer(uint32_t row, uint32_t col = 0) const { return bits_as<int32_t>((*this)(row, col)); }
};

}  // namespace headrace
