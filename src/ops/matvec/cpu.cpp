#include "ops/matvec/cpu.h"

#include <algorithm>

#include "ops/matvec/cpu_dots.h"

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

Task sum_block(const ComputeFields& fields, Context& context, uint32_t outputs, bool follows) {
  const uint32_t k = fields.depth;
  const TileShape shape = matvec_tile(k, matvec_width(fields));
  const Matrix sums = sums_of(fields, context);
  constexpr uint32_t kStride = kMatvecTileCols + 16;  // with a cache line between rows
  static_assert(kMatvecMaxRows * kStride <= kWorkspaceFloats);
  WideRows x{.data = context.workspace(), .stride = kStride, .rows = fields.rows};
  std::fill_n(sums.row<float>(0), fields.rows * fields.block, 0.0F);

  for (uint32_t col = 0; col < k; col += shape.cols) {
    x.cols = std::min(shape.cols, k - col);
    if (fields.streamed != 0) {
      for (uint32_t row = 0; row < x.rows; row += shape.rows) {
        const Matrix tile = co_await context.next_tile(shape, DType::kBf16);
        widen(tile, x.slice(row, std::min(shape.rows, x.rows - row)));
      }
    } else if (!follows || x.cols < k) {  // an x of one tile's width is still there from the block before
      widen(context.at(fields.a).from(0, col), x);
    }

    for (uint32_t row = 0; row < outputs; row += shape.rows) {
      const Matrix tile = co_await context.next_tile(shape, DType::kBf16);
      add_dots(x, tile, std::min(shape.rows, outputs - row), sums.from(0, row), context.upcoming_tile());
    }
  }
}

Task matvec(const ComputeFields& fields, Context& context) {
  for (uint32_t first = 0; first < fields.cols; first += fields.block) {
    const uint32_t outputs = std::min(fields.block, fields.cols - first);
    co_await sum_block(fields, context, outputs, first != 0);
    write_block(sums_of(fields, context), context.at(fields.out).from(0, first), fields.rows, outputs);
  }
}

}  // namespace headrace::cpu
