#include "ops/matvec/cpu.h"

#include <algorithm>

#include "ops/matvec/cpu_dots.h"
#include "ops/matvec/cpu_packed.h"

namespace headrace::cpu {
namespace {

void write_block(const Matrix& sums, const Matrix& out, uint32_t rows, uint32_t cols) {
  for (uint32_t row = 0; row < rows; ++row) {
    const float* first = sums.row<float>(row);
    if (out.dtype == DType::kBf16) {
      std::transform(first, first + cols, out.row<uint16_t>(row), to_bf16);
    } else {
      std::copy_n(first, cols, out.row<float>(row));
    }
  }
}

}  // namespace

Task sum_block(const ops::Matvec& uop, Context& context, uint32_t outputs, bool follows) {
  const uint32_t k = uop.k;
  const TileShape shape = ops::matvec_tile(k, uop.tile_cols());
  const TileShape weights = ops::matvec_tile(k, uop.tile_cols(), uop.encoding);
  const Matrix sums = sums_of(uop, context);
  constexpr uint32_t kStride = ops::kMatvecTileCols + 16;  // with a cache line between rows
  static_assert(ops::kMatvecMaxRows * kStride <= kWorkspaceFloats);
  WideRows x{.data = context.workspace(), .stride = kStride, .rows = uop.rows};
  std::fill_n(sums.row<float>(0), uop.rows * uop.block, 0.0F);

  for (uint32_t col = 0; col < k; col += shape.cols) {
    x.cols = std::min(shape.cols, k - col);
    if (uop.streamed) {
      for (uint32_t row = 0; row < x.rows; row += shape.rows) {
        const Matrix tile = co_await context.next_tile(shape, DType::kBf16);
        widen(tile, x.slice(row, std::min(shape.rows, x.rows - row)));
      }
    } else if (!follows || x.cols < k) {  // an x of one tile's width is still there from the block before
      widen(context.at(uop.x).from(0, col), x);
    }

    for (uint32_t row = 0; row < outputs; row += weights.rows) {
      const Matrix tile = co_await context.next_tile(weights, DType::kBf16, uop.encoding);
      (is_packed(uop.encoding) ? add_packed_dots : add_dots)(x, tile, std::min(weights.rows, outputs - row),
                                                             sums.from(0, row), context.upcoming_tile());
    }
  }
}

Task run(const ops::Matvec& uop, Context& context) {
  for (uint32_t first = 0; first < uop.cols; first += uop.block) {
    const uint32_t outputs = std::min(uop.block, uop.cols - first);
    co_await sum_block(uop, context, outputs, first != 0);
    write_block(sums_of(uop, context), context.at(uop.out).from(0, first), uop.rows, outputs);
  }
}

}  // namespace headrace::cpu
