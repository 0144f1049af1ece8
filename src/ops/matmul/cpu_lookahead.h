// What a GEMM prefetches. A burst of prefetches stalls the core, so they go out between the products.
#pragma once

#include <algorithm>
#include <cstdint>

#include "isa/cpu_handler.h"

namespace headrace::cpu {

/// The rows of the next step's tile that have yet to be prefetched.
class NextTile {
 public:
  NextTile() = default;

  /// Tiles lie in their tensors, so the next is `k` columns to the right of this one.
  NextTile(const Matrix& tile, uint32_t rows, uint32_t k)
      : pitch_(tile.pitch), rows_(static_cast<int32_t>(rows)) {
    const Layout layout{.dtype = tile.dtype, .encoding = tile.encoding};
    bytes_ = layout.offset_of(k);
    band_rows_ = static_cast<int32_t>(layout.band_rows());
    band_ = tile.data + bytes_;
  }

  /// Into the second-level cache, since a whole tile would push the current one out of the first.
  [[gnu::always_inline]] void prefetch(uint32_t rows) {
    const int32_t end = std::max(rows_ - static_cast<int32_t>(rows), 0);
    for (; rows_ > end; rows_ -= band_rows_, band_ += pitch_) {
      for (uint32_t at = 0; at < bytes_; at += kCacheLineBytes) __builtin_prefetch(band_ + at, 0, 2);
    }
  }

 private:
  const std::byte* band_ = nullptr;
  size_t pitch_ = 0;
  uint32_t bytes_ = 0;
  int32_t rows_ = 0, band_rows_ = 1;
};

struct Lookahead {
  NextTile x, weights;
};

}  // namespace headrace::cpu
