// One step along k of a matmul or a skinny GEMM: a tile of x, and the tiles of weights that multiply it.
#pragma once

#include <algorithm>

#include "ops/matmul/cpu_blocks.h"

namespace headrace::cpu {

class GemmStep {
 public:
  GemmStep(uint32_t rows, DType type, Encoding encoding)
      : rows_(rows),
        word_(type == DType::kBf16 && encoding != Encoding::kF16 ? fastest_word() : Word::kFloat),
        band_(std::max(sums_at_once(word_), kAtomRows)) {}

  /// For at most two lines of x.
  void set_x(const Matrix& x, uint32_t k) {
    k_ = k;
    for (uint32_t col = 0; col < k; col += kAtomCols)
      to_columns(x.from(0, col), rows_, std::min(kAtomCols, k - col), &x_[words(col)], word_);
    ahead_.x = NextTile(x, rows_, k);
  }

  /// With weights [outputs, k]. Those that are words already are read where they lie. The others are widened
  /// band by band, so that they stay in the first-level cache.
  void multiply(const Matrix& weights, uint32_t outputs, Column* sums) {
    const bool are_words = !is_packed(weights.encoding) && k_ % 32 == 0 &&
                           weights.dtype == (word_ == Word::kPair ? DType::kBf16 : DType::kF32);
    const uint32_t in_place = are_words ? outputs / band_ * band_ : 0,
                   stride = words(round_up(k_, kAtomCols));
    ahead_.weights = NextTile(weights, in_place, k_);
    if (in_place != 0) accumulate(sums, in_place, weights.data, weights.pitch);
    for (uint32_t first = in_place; first < outputs; first += band_) {
      const uint32_t count = std::min(band_, outputs - first);
      const Matrix band = rows_from(weights, first);
      widen_block(band, count, k_, weights_, stride, word_);
      NextTile(band, count, k_).prefetch(count);
      accumulate(sums + first, count, weights_, stride * sizeof(float));
    }
  }

  /// With weights [k, outputs], where k is at most a line.
  void multiply_transposed(const Matrix& weights, uint32_t outputs, Column* sums) {
    widen_transposed(weights, k_, outputs, weights_, kAtomCols, word_);
    accumulate(sums, outputs, weights_, kAtomCols * sizeof(float));
  }

  /// For at most a line of the addend, which takes the place of x.
  void add(const Matrix& addend, uint32_t cols, Column* sums) {
    to_columns(addend, rows_, cols, x_);
    for (uint32_t col = 0; col < cols; ++col) {
      for (uint32_t row = 0; row < rows_; ++row) sums[col].rows[row] += x_[col].rows[row];
    }
  }

 private:
  void accumulate(Column* sums, uint32_t count, const void* weights, size_t pitch) {
    add_products(sums, count, {weights, pitch, word_}, x_, words(k_), rows_, &ahead_);
  }

  static Matrix rows_from(Matrix tile, uint32_t row) {
    tile.data += (is_packed(tile.encoding) ? row / kAtomRows : row) * tile.pitch;
    return tile;
  }

  uint32_t words(uint32_t elements) const { return words_in(elements, word_); }

  Column x_[2 * kAtomCols] = {};
  alignas(64) float weights_[kPanelRows * kAtomCols] = {};
  uint32_t rows_, k_ = 0;
  Word word_;
  uint32_t band_;  // rows of weights
  Lookahead ahead_;
};

}  // namespace headrace::cpu
