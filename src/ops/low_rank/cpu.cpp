#include "ops/low_rank/cpu.h"

#include <new>

#include "isa/address.h"
#include "ops/matmul/cpu_blocks.h"
#include "ops/matvec/cpu.h"

namespace headrace::cpu {
namespace {

struct Workspace {
  float sums[kMatvecMaxRows][kExpandMaxCols] = {};
  float page[kExpandPageRanks][kExpandMaxCols] = {};
};
static_assert(sizeof(Workspace) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task shrink(const ComputeFields& fields, Context& context) {
  ComputeFields product = fields;
  product.block = fields.cols;
  const uint32_t live =
      paged_rows(context.reg(fields.first), context.reg(fields.last), kShrinkPageRanks, fields.cols);
  co_await sum_block(product, context, live, false);

  const Matrix sums = sums_of(product, context), masks = context.at(fields.b), out = context.at(fields.out);
  for (uint32_t row = 0; row < fields.rows; ++row) {
    for (uint32_t col = 0; col < fields.cols; ++col) {
      const float mask = col < live ? masks.row<float>(row)[col] : 0;
      out.from(row, 0).set(col, mask == 0 ? 0 : mask * sums.row<float>(row)[col]);
    }
  }
}

Task expand(const ComputeFields& fields, Context& context) {
  auto& [sums, page] = *new (context.workspace()) Workspace;
  const Matrix shrunk = context.at(fields.b);
  const uint32_t live = paged_rows(0, context.reg(fields.last), kExpandPageRanks, fields.depth);
  for (uint32_t done = 0; done < live; done += kExpandPageRanks) {
    const Matrix tile = co_await context.next_tile(expand_tile(fields.block, fields.cols), DType::kBf16);
    widen_block(tile.from(0, fields.block), kExpandPageRanks, fields.cols, page[0], kExpandMaxCols);
    for (uint32_t row = 0; row < fields.rows; ++row) {
      for (uint32_t rank = 0; rank < kExpandPageRanks; ++rank) {
        float weight = 0;
        for (uint32_t part = 0; part < expand_parts(fields); ++part)
          weight += shrunk.from(row, part * fields.depth).get(done + rank);
        if (weight == 0) continue;  // as are those of the other rows' adapters
        for (uint32_t col = 0; col < fields.cols; ++col) sums[row][col] += weight * page[rank][col];
      }
    }
  }
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const Matrix addend = context.at(fields.a).from(row, 0), out = context.at(fields.out).from(row, 0);
    for (uint32_t col = 0; col < fields.cols; ++col) out.set(col, addend.get(col) + sums[row][col]);
  }
}

}  // namespace headrace::cpu
