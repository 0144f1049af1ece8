#pragma once

#include "ops/gpu_widened.cuh"
#include "ops/matmul/gpu_grouped.cuh"
#include "ops/skinny/op.h"

namespace headrace::ops {

/// Warp w has band w of both tiles of weights, so a gate and its partner meet in one thread. The second half
/// of a step is that band's next line, or in tiles of one line the band 8 further down.
struct Skinny::Gpu {
  template <class Context>
  __device__ __forceinline__ static void run(Context& context, const Skinny& uop) {
    if (uop.biased) keep_biases(context, uop);
    const uint32_t steps = uop.k / kAtomCols >> (uop.width == kAtomCols ? 0 : 1);
    if (uop.rows <= 32) return multiply<32>(context, uop, steps);
    multiply<kSkinnyMaxRows>(context, uop, steps);
  }

 private:
  static constexpr uint32_t kHalfRows = kComputeWarps * kAtomRows;

  /// In place of a band that the tiles lack, a warp reads their last.
  class Where {
   public:
    __device__ __forceinline__ Where(uint32_t thread, const Skinny& uop) {
      const uint32_t bands = uop.height / kAtomRows, warp = ptx::opaque(thread) / kWarpSize;
      const bool has_two_lines = uop.width != kAtomCols;
      band_[0] = min(warp, bands - 1);
      band_[1] = has_two_lines ? bands + band_[0] : min(warp + kComputeWarps, bands - 1);
      second_line_ = has_two_lines ? round_up(uop.rows, kAtomRows) * kLineBytes : 0;
    }

    __device__ __forceinline__ Bands bands(const Tile (&weights)[2], uint32_t half,
                                           uint32_t band_bytes) const {
      const uint32_t offset = band_[half] * band_bytes;
      return {weights[0].data + offset, weights[1].data + offset};
    }

    __device__ uint32_t second_line() const { return second_line_; }

   private:
    uint32_t band_[2], second_line_;
  };

  /// The sums of kRows rows past the tile of x are garbage, and are never stored.
  template <uint32_t kRows, class Context>
  __device__ __forceinline__ static void multiply(Context& context, const Skinny& uop, uint32_t steps) {
    float sums[kRows] = {};
    const Where where(context.thread(), uop);
    const auto run_steps = [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
      multiply_widened<Atom, 2>(context, where, steps, sums);
    };
    context.await_tiles(0, 3);
    if (uop.grouped && context.is_cut_short(1) && context.is_cut_short(2)) {
      context.release_tiles(3);
    } else if (!formats::AllAtoms::visit(uop.encoding, run_steps)) {
      run_steps(formats::Tag<RowsAtom>());
    }

    if (uop.width != kAtomCols) {
#pragma unroll
      for (uint32_t i = 0; i < kRows / 2; ++i) sums[i] += sums[kRows / 2 + i];
    } else {
      write<kRows>(context, uop, kHalfRows, sums + kRows / 2);
    }
    write<kRows>(context, uop, 0, sums);
  }

  /// A wait after the steps would make ptxas serialise them, and they leave no register free. So the biases
  /// come first, and wait in scratch: a pair for each row of the two tiles of weights, by its own warp.
  template <class Context>
  __device__ __forceinline__ static void keep_biases(Context& context, const Skinny& uop) {
    const Biases biases(context, uop.gated, uop.height);
    const uint32_t col = context.thread() / 4 + context.lane() % 2 * kHalfRows;
    context.view(uop.scratch).template as<float2>()[col] = {biases.at(0, col), biases.at(1, col)};
    biases.release();
  }

  /// The sums of the tiles' rows from `first` on.
  template <uint32_t kRows, class Context>
  __device__ __forceinline__ static void write(Context& context, const Skinny& uop, uint32_t first,
                                               float* sums) {
    const View out = context.view(uop.out);
    const uint32_t col = first + context.thread() / 4, own_row = context.lane() % 4 * 2;
    const auto set = [&]<bool kIsBf16>(uint32_t own_col, uint32_t rows, const float* values) {
      const View own{out.as<std::byte>(own_row) + own_col * (kIsBf16 ? 2 : 4), out.pitch, kIsBf16};
#pragma unroll
      for (uint32_t i = 0; i < kRows / 4; ++i) {
        if (i / 2 * 8 + i % 2 + own_row < rows) own.set(i / 2 * 8 + i % 2, 0, values[i / 2 * 4 + i % 2]);
      }
    };
    const auto set_both = [&]<bool kIsBf16>() {
      set.template operator()<kIsBf16>(col, col < min(uop.cols, uop.height) ? uop.rows : 0, sums);
      if (uop.gated) return;
      set.template operator()<kIsBf16>(
          uop.height + col, col < uop.height && uop.height + col < uop.cols ? uop.rows : 0, sums + 2);
    };
    if (uop.biased) {
      const float2 biases = context.view(uop.scratch).template as<float2>()[col];
#pragma unroll
      for (uint32_t i = 0; i < kRows / 2; ++i) sums[i] += i / 2 % 2 == 0 ? biases.x : biases.y;
    }
    if (uop.gated) {
      specialise(uop.activation, [&](Activation activation) {
#pragma unroll
        for (uint32_t i = 0; i < kRows / 2; i += 4) {
          sums[i] = activate(activation, sums[i], sums[i + 2]);
          sums[i + 1] = activate(activation, sums[i + 1], sums[i + 3]);
        }
      });
    }
    out.is_bf16 ? set_both.template operator()<true>() : set_both.template operator()<false>();
    __syncwarp();
  }
};

}  // namespace headrace::ops
