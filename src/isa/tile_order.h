// The order in which the handler of a registered operator takes the tiles of an input.
#pragma once

#include "headrace/operator.h"

namespace headrace {

/// The part of the input that a tile holds. It has no rows if the tile is past the last, or nothing is
/// streamed.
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

}  // namespace headrace
