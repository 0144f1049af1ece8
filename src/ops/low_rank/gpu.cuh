#pragma once

#include "isa/address.h"
#include "ops/low_rank/op.h"
#include "ops/matvec/gpu.cuh"

namespace headrace::ops {

struct Shrink::Gpu : Matvec::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Shrink& uop) {
    const Matvec product = uop.product();
    const uint32_t live =
        paged_rows(context.reg(uop.first), context.reg(uop.last), kShrinkPageRanks, uop.cols);
    auto* const sums = context.view(uop.scratch).template as<float>();
    context.await_operands();
    sum_block(context, product, live, sums);
    context.sync();
    const View masks = context.view(uop.mask), out = context.view(uop.out);
    for_each_cell(context, uop.rows, uop.cols, [&](uint32_t row, uint32_t col) {
      const float mask = masks.as<float>(row)[col], total = total_of<Context>(product, sums, row, col);
      out.set(row, col, col < live && mask != 0 ? mask * total : 0);
    });
  }
};

/// The warps share the columns, a granule of the page each in turn, so no sum passes between them.
struct Expand::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Expand& uop) {
    constexpr uint32_t kGranules = kExpandMaxCols / 8 / Context::kWarps;  // of a warp
    const uint32_t lane = context.lane(),
                   live = paged_rows(0, context.reg(uop.last), kExpandPageRanks, uop.ranks);
    // Rows past the last, and columns that the tile lacks, only reach sums that are never stored.
    const std::byte* const shrunk =
        context.view(uop.shrunk).row(min(lane % 16, uop.rows - 1)).granule(lane / 16);
    const uint32_t own_granule = uop.phase / 8 + context.warp() + lane / 16 * Context::kWarps;

    float4 sums[kGranules] = {};
#pragma unroll 1
    for (uint32_t rank = 0; rank < live; rank += kExpandPageRanks) {
      const Row row = context.next_tile().row(lane % 16, kExpandPageRanks);
      ptx::Fragments pairs[kGranules / 2];
#pragma unroll
      for (uint32_t i = 0; i < kGranules / 2; ++i)
        pairs[i] = ptx::load_transposed_fragments(row.granule(own_granule + 2 * i * Context::kWarps));
      context.release_tile();
#pragma unroll 1
      for (uint32_t col = rank; col < uop.parts * uop.ranks; col += uop.ranks) {
        const ptx::Fragments weights = ptx::load_fragments(shrunk + col * sizeof(uint16_t));
#pragma unroll
        for (uint32_t i = 0; i < kGranules; ++i)
          ptx::mma(sums[i], weights, pairs[i / 2].at[i % 2 * 2], pairs[i / 2].at[i % 2 * 2 + 1]);
      }
    }

    context.sync();  // `out` may be the place of `shrunk`
    const View addend = context.view(uop.addend), out = context.view(uop.out);
    const auto finish = [&](uint32_t row, uint32_t col, float2 sum) {
      if (row >= uop.rows || col >= uop.cols) return;
      const float2 more = addend.get2(row, col);
      out.set2(row, col, {more.x + sum.x, more.y + sum.y});
    };
#pragma unroll
    for (uint32_t i = 0; i < kGranules; ++i) {
      const uint32_t col = (context.warp() + i * Context::kWarps) * 8 + lane % 4 * 2;
      finish(lane / 4, col, {sums[i].x, sums[i].y});
      finish(lane / 4 + 8, col, {sums[i].z, sums[i].w});
    }
    __syncwarp();
  }
};

}  // namespace headrace::ops
