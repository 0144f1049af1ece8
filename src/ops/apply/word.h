// The µop of an operator of the short form, and the order in which its handler takes the tiles of an input.
#pragma once

#include <cstddef>

#include "isa/operator.h"

namespace headrace::ops {

struct Applied {
  Place out, scratch;
  uint32_t row = 0, col = 0;  // the corner of its piece of the result
  uint16_t rows = 0, cols = 0;
  Place inputs[op::kWords];  // the operator's struct takes the room of those that it does not have

  static constexpr size_t offset_of_word(size_t number) { return offsetof(Applied, inputs) + 4 * number; }

  HEADRACE_PORTABLE Region piece() const { return {row, rows, col, cols}; }
};

/// The rows or the columns of a piece, as a µop holds them. No arena has room for more rows.
constexpr uint32_t kLargestPiece = UINT16_MAX;

/// The part of the input that a tile holds. It has no rows past the last, or if nothing is streamed.
HEADRACE_PORTABLE Region tile_at(const op::Need& need, uint32_t row, uint32_t col) {
  const auto cut = [](uint32_t size, uint32_t left) { return size < left ? size : left; };
  const Region& all = need.region;
  return {row, cut(need.tile.rows, all.row + all.rows - row), col,
          cut(need.tile.cols, all.col + all.cols - col)};
}

HEADRACE_PORTABLE Region first_tile(const op::Need& need) {
  return tile_at(need, need.region.row, need.region.col);
}

HEADRACE_PORTABLE Region tile_after(const op::Need& need, const Region& part) {
  const bool ends_row = part.col + part.cols == need.region.col + need.region.cols;
  return tile_at(need, ends_row ? part.row + part.rows : part.row,
                 ends_row ? need.region.col : part.col + part.cols);
}

}  // namespace headrace::ops
