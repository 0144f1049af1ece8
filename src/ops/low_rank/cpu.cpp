#include <new>

#include "isa/address.h"
#include "isa/cpu_handler.h"
#include "ops/low_rank/op.h"
#include "ops/matmul/cpu_blocks.h"
#include "ops/matvec/cpu.h"

namespace headrace::cpu {
namespace {

struct Workspace {
  float sums[ops::kMatvecMaxRows][ops::kExpandMaxCols] = {};
  float page[ops::kExpandPageRanks][ops::kExpandMaxCols] = {};
};
static_assert(sizeof(Workspace) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task run(const ops::Shrink& uop, Context& context) {
  const ops::Matvec product = uop.product();
  const uint32_t live =
      paged_rows(context.reg(uop.first), context.reg(uop.last), ops::kShrinkPageRanks, uop.cols);
  co_await sum_block(product, context, 0, live);

  const Matrix sums = sums_of(product, context), masks = context.at(uop.mask), out = context.at(uop.out);
  for (uint32_t row = 0; row < uop.rows; ++row) {
    for (uint32_t col = 0; col < uop.cols; ++col) {
      const float mask = col < live ? masks.row<float>(row)[col] : 0;
      out.from(row, 0).set(col, mask == 0 ? 0 : mask * sums.row<float>(row)[col]);
    }
  }
}

Task run(const ops::Expand& uop, Context& context) {
  auto& [sums, page] = *new (context.workspace()) Workspace;
  const Matrix shrunk = context.at(uop.shrunk);
  const uint32_t live = paged_rows(0, context.reg(uop.last), ops::kExpandPageRanks, uop.ranks);
  for (uint32_t done = 0; done < live; done += ops::kExpandPageRanks) {
    const Matrix tile = co_await context.next_tile(ops::expand_tile(uop.phase, uop.cols), DType::kBf16);
    widen_block(tile.from(0, uop.phase), ops::kExpandPageRanks, uop.cols, page[0], ops::kExpandMaxCols);
    for (uint32_t row = 0; row < uop.rows; ++row) {
      for (uint32_t rank = 0; rank < ops::kExpandPageRanks; ++rank) {
        float weight = 0;
        for (uint32_t part = 0; part < uop.parts; ++part)
          weight += shrunk.from(row, part * uop.ranks).get(done + rank);
        if (weight == 0) continue;  // as are those of the other rows' adapters
        for (uint32_t col = 0; col < uop.cols; ++col) sums[row][col] += weight * page[rank][col];
      }
    }
  }
  for (uint32_t row = 0; row < uop.rows; ++row) {
    const Matrix addend = context.at(uop.addend).from(row, 0), out = context.at(uop.out).from(row, 0);
    for (uint32_t col = 0; col < uop.cols; ++col) out.set(col, addend.get(col) + sums[row][col]);
  }
}

}  // namespace headrace::cpu
