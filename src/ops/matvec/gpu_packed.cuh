#pragma once

#include "ops/gpu_weights.cuh"
#include "ops/matvec/op.h"

namespace headrace::ops {

/// One block of a matvec of packed weights. As with row-major ones, warp w has lines w and w + 8 of each
/// tile, keeps them of x in registers for a column of tiles, and adds the same partial sums in the same
/// order.
///
/// Packed tiles arrive up to four times as often, and a warp issues in order, so every wait that it meets
/// counts. So a *turn* takes two tiles, with two bands as the 16-row operand of `mma`, and the answers about
/// the next two tiles arrive behind its arithmetic.
template <class Atom, bool kTall, class Context>
class PackedMatvec {
 public:
  __device__ __forceinline__ PackedMatvec(Context& context, const Matvec& uop)
      : context_(context),
        uop_(uop),
        warp_(ptx::opaque(context.thread()) / kWarpSize),
        lane_(ptx::opaque(context.lane())),
        stride_(uop.rows * kAtomRows),
        own_rows_(static_cast<int32_t>(ptx::kept(uop.rows - lane_ % 4 * 2))) {}

  __device__ __forceinline__ void run(uint32_t outputs, float* scratch) {
    const uint32_t tiles = ptx::from_lane(0, ceil_div(outputs, kTileBands * kAtomRows));
    const uint32_t first = ptx::kept(warp_ * uop_.block * uop_.rows + lane_ % 4 * 2 * kAtomRows + lane_ / 4);
    next_ = context_.peek_tiles().resolve();
#pragma unroll 1
    for (uint32_t col = 0; col < uop_.k; col += uop_.tile_cols()) {
      begin_column(col);
      float* sums = scratch + first;
#pragma unroll 1
      for (auto left = static_cast<int32_t>(tiles); left > 0; left -= 2, sums += 2 * kTileBands * stride_)
        turn(left > 1, col > 0, sums);
    }
  }

 private:
  static constexpr uint32_t kLines = 2, kHalves = kTall ? 2 : 1;  // of x, which are 8 rows each
  static constexpr uint32_t kTileBands = matvec_tile_bands(Atom::kEncoding);
  /// Only lossless weights need the row-major handler's two chains of `mma` for each line.
  static constexpr uint32_t kChains = Atom::kEncoding == Encoding::kBf12 ? 2 : 1;
  static_assert(Context::kWarps * kLines * kAtomCols == kMatvecTileCols);

  using Shares = typename Atom::Share[2 * kLines];  // of the top band, and then of the bottom

  __device__ static float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

  __device__ __forceinline__ void await(uint32_t tiles) {
    if (next_.landed >= tiles) return;
    context_.await_tiles(0, tiles);
    next_ = context_.peek_tiles().resolve();
  }

  /// In place of a line that the column lacks, the warp reads the first, and drops its products. Rows of x
  /// past the last only reach sums that are never stored.
  __device__ __forceinline__ void begin_column(uint32_t col) {
    const uint32_t lines = min(uop_.k - col, uop_.tile_cols()) / kAtomCols;
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      has_line_[i] = warp_ + i * Context::kWarps < lines;
      line_[i] = has_line_[i] ? warp_ + i * Context::kWarps : 0;
    }
    if (!uop_.streamed) {
#pragma unroll
      for (uint32_t half = 0; half < kHalves; ++half) {
        Row row = context_.view(uop_.x).row(min(8 * half + lane_ % 8, uop_.rows - 1));
        row.start += col * sizeof(uint16_t);
        load_x(row, x_[half]);
      }
      return;
    }
    await(kHalves);
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half)
      load_x(next_.tiles[half].row(lane_ % 8, kAtomRows), x_[half]);
    context_.release_tiles(kHalves);
    next_ = context_.peek_tiles().resolve();
  }

  __device__ __forceinline__ void load_x(const Row& row, ptx::Fragments* quads) const {
    const uint32_t fragment = kChains == 2 ? lane_ / 16 + lane_ / 8 % 2 * 2 : lane_ / 8;
#pragma unroll
    for (uint32_t i = 0; i < 2 * kLines; ++i)
      quads[i] = ptx::load_fragments(row.granule(i % 2 * 4 + fragment) + line_[i / 2] * row.line_stride);
  }

  __device__ __forceinline__ void turn(bool has_second, bool adds, float* sums) {
    const uint32_t tiles = has_second ? 2 : 1;
    await(tiles);
    Shares shares[kTileBands];
#pragma unroll
    for (uint32_t band = 0; band < 2 * kTileBands; ++band) {
      const Atom* const atoms =
          atoms_of<Atom>(band >= kTileBands && has_second ? next_.tiles[1] : next_.tiles[0]);
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i)
        shares[band / 2][band % 2 * kLines + i] =
            atoms[line_[i] * kTileBands + band % kTileBands].share(lane_);
    }
    context_.release_tiles(tiles);
    const auto peeked = context_.peek_tiles();
#pragma unroll
    for (uint32_t i = 0; i < kTileBands; ++i) {
      if (i == 0 || has_second) add_products(shares[i], adds, sums + 2 * i * stride_);
    }
    next_ = peeked.resolve();
  }

  /// To the lane's sums of two bands, which are of two rows of each half of x.
  __device__ __forceinline__ void add_products(const Shares& shares, bool adds, float* sums) const {
    float4 totals[kHalves] = {};
#pragma unroll
    for (uint32_t half = 0; half < kHalves; ++half) {
      const float *top = sums + 8 * half * kAtomRows, *bottom = top + stride_;
      if (adds) totals[half] = {top[0], top[kAtomRows], bottom[0], bottom[kAtomRows]};
    }
#pragma unroll
    for (uint32_t round = 0; round < Atom::kTerms; ++round) {
      LanePairs weights[2 * kLines];
      if constexpr (Atom::kTerms == 1) {
        widen<Atom>(shares, 0, lane_, weights);
      } else {
#pragma unroll
        for (uint32_t i = 0; i < 2 * kLines; ++i) weights[i] = Atom::widen(shares[i / 2 * 2 + round], i % 2);
      }
#pragma unroll
      for (uint32_t half = 0; half < kHalves; ++half) multiply(weights, x_[half], round, totals[half]);
    }
#pragma unroll
    for (int32_t half = 0; half < kHalves; ++half) {
      float *const top = sums + 8 * half * kAtomRows, *const bottom = top + stride_;
      if (own_rows_ > 8 * half) top[0] = totals[half].x, bottom[0] = totals[half].z;
      if (own_rows_ > 8 * half + 1) top[kAtomRows] = totals[half].y, bottom[kAtomRows] = totals[half].w;
    }
    __syncwarp();
  }

  /// A round multiplies both lines, or if weights have two terms, both of one line. A quad of x has four
  /// fragments, of which the row-major handler's `mma` takes 0 and 2, or 1 and 3.
  __device__ __forceinline__ void multiply(const LanePairs (&weights)[2 * kLines], const ptx::Fragments* x,
                                           uint32_t round, float4& total) const {
    const auto line_of = [&](uint32_t i) { return Atom::kTerms == 1 ? i : round; };
    float4 products[kLines][kChains] = {};
#pragma unroll
    for (uint32_t step = 0; step < 4; ++step) {
      const uint32_t left = step / 2 * 4 + (kChains == 2 ? step % 2 : step % 2 * 2);
#pragma unroll
      for (uint32_t i = 0; i < kLines; ++i) {
        const ptx::Fragments& quad = x[2 * line_of(i) + step / 2];
        ptx::mma(products[i][step % kChains],
                 operand_of(weights[i], weights[kLines + i], left, left + kChains), quad.at[step % 2 * 2],
                 quad.at[step % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (uint32_t i = 0; i < kLines; ++i) {
      const float4 line = kChains == 1 ? products[i][0] : plus(products[i][0], products[i][kChains - 1]);
      if (has_line_[line_of(i)]) total = plus(total, line);
    }
  }

  Context& context_;
  const Matvec& uop_;
  /// The compiler must not know that the warp's number is uniform, or it forms each address in the uniform
  /// registers, which are slow to reach.
  uint32_t warp_, lane_;
  uint32_t stride_;   // between the sums of two bands
  int32_t own_rows_;  // of x, from the lane's first
  bool has_line_[kLines] = {};
  uint32_t line_[kLines] = {};
  ptx::Fragments x_[kHalves][2 * kLines] = {};
  TilesAhead next_{};
};

template <class Context>
__device__ __forceinline__ void sum_packed_block(Context& context, const Matvec& uop, uint32_t outputs,
                                                 float* sums) {
  formats::AllAtoms::visit(uop.encoding, [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
    if (uop.rows > 8) return PackedMatvec<Atom, true, Context>(context, uop).run(outputs, sums);
    PackedMatvec<Atom, false, Context>(context, uop).run(outputs, sums);
  });
}

}  // namespace headrace::ops
