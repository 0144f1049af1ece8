#pragma once

#include "isa/gpu_handler.cuh"
#include "ops/gpu_epilogue.cuh"
#include "ops/matvec/gpu_norm.cuh"
#include "ops/matvec/gpu_packed.cuh"
#include "ops/matvec/gpu_totals.cuh"

namespace headrace::ops {

/// A warp's lines of 8 rows, as *quads*: the four fragments of 32 columns that one instruction loads.
///
/// An mma takes a quad of x as it is loaded, as 16 rows by 16 columns: fragments 0 and 2 are its top rows,
/// 1 and 3 its bottom rows. So one mma with the weights' fragments 0 and 2 is right in its top half, and
/// one with 1 and 3 in its bottom half. The weights are loaded in that order, and no register is moved.
/// With kWholeLines, the columns are known to end where a line does.
template <uint32_t kWarps, bool kWholeLines>
class MatvecShare {
 public:
  static constexpr bool kAsX = false, kAsWeights = true;

  /// Columns from `cols` on count as zero.
  __device__ MatvecShare(uint32_t warp, uint32_t lane, uint32_t cols)
      : first_col_(warp * kLineCols), lane_(lane), cols_(cols) {}

  /// From a slot, all of which may be read. Each lane passes row lane % 8.
  template <bool kWeights>
  __device__ __forceinline__ void load(const Row& row) {
    const uint32_t granule = first_col_ / 8 + fragment_at<kWeights>(lane_ / 8);
    const std::byte* const starts[2] = {row.granule(granule), row.granule(granule + 4)};
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i)
      quads_[i] = ptx::load_fragments(starts[i % 2] + i / 2 * kWarps * row.line_stride);
    clear_tail<kWeights>();
  }

  /// x, from a place that ends with the columns.
  __device__ __forceinline__ void load_within(const uint16_t* row) {
    const uint16_t* const last = row + (cols_ - 1) / 8 * 8;
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) {
      const uint16_t* const at = row + first_col_ + lane_ / 8 * 8 + offset_of(i);
      quads_[i] = ptx::load_fragments(at < last ? at : last);
    }
    clear_tail<kAsX>();
  }

  /// For x. `weights` is the norm's row from this column of tiles on.
  __device__ __forceinline__ NormShare normalise(const Matvec& uop, const uint16_t* weights) {
    MatvecShare own = *this;
    own.load_within(weights);
    NormShare norm(uop);
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i)
      norm.apply(quads_[i], own.quads_[i], first_col_ + offset_of(i / 2 * 2) < cols_);
    return norm;
  }

  /// `sum` plus these rows times the weights' transpose, laid out as a fragment. Each line has sums of its
  /// own, so one that is past the weights' columns is simply left out.
  __device__ __forceinline__ float2 times(const MatvecShare& weights, float2 sum) const {
    float4 tops[kLines] = {}, bottoms[kLines] = {};
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) {
      ptx::mma(tops[i / 2], quads_[i], weights.quads_[i].at[0], weights.quads_[i].at[1]);
      ptx::mma(bottoms[i / 2], quads_[i], weights.quads_[i].at[2], weights.quads_[i].at[3]);
    }
#pragma unroll
    for (uint32_t line = 0; line < kLines; ++line) {
      if (first_col_ + offset_of(2 * line) < weights.cols_)
        sum = {sum.x + (tops[line].x + bottoms[line].z), sum.y + (tops[line].y + bottoms[line].w)};
    }
    return sum;
  }

 private:
  static constexpr uint32_t kLineCols = kLineBytes / 2, kQuadCols = kLineCols / 2;
  static constexpr uint32_t kLines = kMatvecTileCols / kLineCols / kWarps, kQuads = 2 * kLines;

  template <bool kWeights>
  __device__ static constexpr uint32_t fragment_at(uint32_t position) {
    return kWeights ? position % 2 * 2 + position / 2 : position;
  }

  /// In columns, from the warp's first.
  __device__ static constexpr uint32_t offset_of(uint32_t quad) {
    return quad / 2 * kWarps * kLineCols + quad % 2 * kQuadCols;
  }

  /// Both factors are cleared, since either may hold NaN there.
  template <bool kWeights>
  __device__ __forceinline__ void clear_tail() {
    if (kWholeLines || cols_ % kLineCols == 0) return;
    // Lifted out of the loop over tiles, the masks would be worked out for whole tiles too.
    const uint32_t own_cols = ptx::opaque(cols_) - first_col_ - 2 * (lane_ % 4);
#pragma unroll
    for (uint32_t i = 0; i < kQuads; ++i) {
#pragma unroll
      for (uint32_t position = 0; position < 4; ++position) {
        const auto left = static_cast<int32_t>(own_cols - offset_of(i) - 8 * fragment_at<kWeights>(position));
        quads_[i].at[position] &= (left > 0 ? 0xFFFFU : 0) | (left > 1 ? 0xFFFF0000U : 0);
      }
    }
  }

  uint32_t first_col_, lane_, cols_;
  ptx::Fragments quads_[kQuads] = {};
};

/// The warps split each tile by lines of 64 columns. A warp keeps its lines of x in registers for a whole
/// column of tiles, so a tile costs one read of shared memory. Its sums wait in scratch, as
/// [warp][tile of the block][row of x][row of the tile], until the block ends and they are added in order.
struct Matvec::Gpu {
  static constexpr bool kAwaitsOperands = true;

  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Matvec& uop) {
    auto* const sums = context.view(uop.scratch).template as<float>();
    // A thread finishes a pair of a block's outputs in each round, and the block's first round sums it.
    uint32_t products = max(context.fused(), 1U), done = 0, first_pair = 0;
    bool is_first = true;
#pragma unroll 1
    do {
      Epilogue epilogue{.result = uop.out};
      if (products == 1 && context.fused() != 0) {
        const Uop next = context.uop(1);
        epilogue = next.as<Epilogue>();
      }
      const uint32_t outputs = min(uint32_t{uop.block}, uop.cols - done);
      const uint32_t shift = 31 - __clz(static_cast<int>(outputs - 1) | 1),
                     pair = first_pair + context.thread();
      const uint32_t row = pair >> shift, col = 2 * (pair - (row << shift));
      const Totals<Context> totals(context, uop, row, col);
      ResultPair result(context, epilogue, row, done + col);
      const bool has_pair = ptx::kept(row < uop.rows && col < outputs) != 0, starts_block = first_pair == 0;
      first_pair += Context::kThreads;
      if (first_pair >= uop.rows << shift) first_pair = 0, done += uop.block;
      if (done >= uop.cols) done = 0, products -= 1;
      products = ptx::opaque(products);

      if (starts_block) {
        if (!is_first) context.sync();
        context.await_operands();
        if (Context::kWarps != kComputeWarps || !is_packed(uop.encoding)) {
          sum_block(context, uop, outputs, sums);
        } else if constexpr (Context::kWarps == kComputeWarps) {
          sum_packed_block(context, uop, outputs, sums);
        }
        context.sync();
      }
      if (has_pair) {
        result.prepare();
        result.write(totals.get());
      }
      __syncwarp();
      is_first = false;
    } while (products != 0);
  }

 protected:
  template <class Context>
  __device__ __forceinline__ static void sum_block(Context& context, const Matvec& uop, uint32_t outputs,
                                                   float* sums) {
    float* const own_sums = sums + context.warp() * uop.block * uop.rows;
    const uint32_t tiles = ceil_div(outputs, kMatvecTileRows);
    if (uop.is_plain()) {
      multiply<true>(context, uop, tiles, own_sums);
    } else {
      multiply<false>(context, uop, tiles, own_sums);
    }
  }

  template <class Context>
  __device__ __forceinline__ static float total_of(const Matvec& uop, const float* sums, uint32_t row,
                                                   uint32_t output) {
    const float* sum = sums + (output / 8 * uop.rows + row) * 8 + output % 8;
    float total = 0;
#pragma unroll
    for (uint32_t warp = 0; warp < Context::kWarps; ++warp) total += sum[warp * uop.block * uop.rows];
    return total;
  }

 private:
  /// A plain matvec's loops have no branch for anything else.
  template <bool kPlain, class Context>
  __device__ __forceinline__ static void multiply(Context& context, const Matvec& uop, uint32_t tiles,
                                                  float* own_sums) {
    using Share = MatvecShare<Context::kWarps, kPlain>;
    const uint32_t lane = context.lane(), width = uop.tile_cols();
    const bool tall = !kPlain && uop.rows > 8;
    const bool has_top = lane / 4 < uop.rows, has_bottom = lane / 4 + 8 < uop.rows;
    const View place = context.view(uop.x);

#pragma unroll 1
    for (uint32_t col = 0; col < uop.k; col += width) {
      const uint32_t cols = min(uop.k - col, width);
      // Rows of x past the last need no mask: they only reach sums that are never stored.
      const auto load_x = [&](uint32_t first_row) {
        Share x(context.warp(), lane, cols);
        if (uop.streamed) {
          x.template load<Share::kAsX>(context.next_tile().row(lane % 8, kMatvecTileRows));
          context.release_tile();
        } else {
          x.load_within(place.as<uint16_t>(min(first_row + lane % 8, uop.rows - 1)) + col);
        }
        if (uop.normalises())
          x.normalise(uop, context.view(uop.norm).template as<uint16_t>() + col)
              .save(context, uop, first_row, col > 0);
        return x;
      };
      const Share top = load_x(0);
      const Share bottom = tall ? load_x(8) : Share(0, 0, 0);

      float2* sum = reinterpret_cast<float2*>(own_sums) + lane;
#pragma unroll 1
      for (uint32_t left = tiles; left > 0; --left, sum += uop.rows * kMatvecTileRows / 2) {
        const float2 earlier = col > 0 && has_top ? sum[0] : float2{};
        Share weights(context.warp(), lane, cols);
        weights.template load<Share::kAsWeights>(context.next_tile().row(lane % 8, kMatvecTileRows));
        context.release_tile();

        const float2 top_sum = top.times(weights, earlier);
        if (has_top) sum[0] = top_sum;
        if (!tall) continue;
        const float2 bottom_sum = bottom.times(weights, col > 0 && has_bottom ? sum[kWarpSize] : float2{});
        if (has_bottom) sum[kWarpSize] = bottom_sum;
      }
    }
  }
};

}  // namespace headrace::ops
