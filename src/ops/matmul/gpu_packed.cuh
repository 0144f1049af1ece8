// A matmul of packed weights, whose sums are transposed. The warps together have one *group* of columns, for
// all 128 rows, and a thread keeps the sums of up to two groups.
#pragma once

#include <cstdint>

#include "ops/gpu_widened.cuh"
#include "ops/matmul/op.h"

namespace headrace::ops {

/// A thread's, for one group.
constexpr uint32_t kGroupSums = kPanelRows / 2;

/// A warp's 16 columns of a panel.
template <DType kType>
class PanelColumns {
 public:
  static constexpr uint32_t kSharers = panel(kType).cols / kWarpRows;  // the warps of a panel

  __device__ PanelColumns(const Tile& tile, uint32_t warp, uint32_t lane) : data_(tile.data) {
    const uint32_t row = kType == DType::kBf16 ? lane / 16 * 8 + lane % 8 : lane % 4 * 2;
    const uint32_t col = warp % kSharers * kWarpRows + (kType == DType::kBf16 ? lane & 8 : lane / 4);
    own_ = row * kLineBytes + (col * bytes_of(kType) ^ row % 8 * kGranuleBytes);
  }

  template <bool kGives>
  __device__ __forceinline__ void exchange(float* sums) const {
#pragma unroll
    for (uint32_t first = 0; first < kGroupSums; first += 8) {
      float* const some = sums + first;  // of 16 rows
      std::byte* const rows = data_ + 2 * first * kLineBytes;
      if constexpr (kType == DType::kF32) {
#pragma unroll
        for (uint32_t i = 0; i < 8; ++i) {
          const uint32_t flipped = i % 2 * (kLineBytes + kGranuleBytes) + i / 2 % 2 * 8 * sizeof(float);
          auto& element = *reinterpret_cast<float*>(rows + i / 4 * 8 * kLineBytes + (own_ ^ flipped));
          kGives ? element = some[i] : some[i] += element;
        }
      } else if constexpr (kGives) {
        ptx::store_transposed_fragments(rows + own_,
                                        {ptx::pack(some[0], some[1]), ptx::pack(some[2], some[3]),
                                         ptx::pack(some[4], some[5]), ptx::pack(some[6], some[7])});
      } else {
        const ptx::Fragments pairs = ptx::load_transposed_fragments(rows + own_);
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) {
          const float2 more = ptx::unpack(pairs.at[i]);
          some[2 * i] += more.x, some[2 * i + 1] += more.y;
        }
      }
    }
  }

 private:
  std::byte* data_;
  uint32_t own_;
};

/// As walk_panels(), for transposed sums. The second group starts at column `second_col`, which is zero if it
/// has other rows. A warp passes over the panels in which it has no columns.
template <bool kGives, DType kType, class Context>
__device__ __forceinline__ void walk_columns(Context& context, float (&sums)[2 * kGroupSums], uint32_t cols,
                                             uint32_t second_col) {
  using Columns = PanelColumns<kType>;
  constexpr uint32_t kPanels = Context::kWarps / Columns::kSharers;  // of a group
#pragma unroll
  for (uint32_t group = 0; group < 2; ++group) {
#pragma unroll 1
    for (uint32_t i = 0; i < kPanels && group * second_col + i * panel(kType).cols < cols; ++i) {
      kGives ? context.await_result() : context.await_tiles(0, 1);
      if (ptx::all(context.warp() / Columns::kSharers == i)) {
        Columns(context.tile(0), context.warp(), ptx::opaque(context.lane()))
            .template exchange<kGives>(&sums[group * kGroupSums]);
      }
      kGives ? context.give_tile() : context.release_tiles(1);
    }
  }
}

/// With two panels of x, a gated matmul's warp has 8 columns of each of its weights. This puts the sums of
/// the first weights in the first group, and their partners in the second.
__device__ __forceinline__ void separate_gates(float (&sums)[2 * kGroupSums]) {
  float apart[2 * kGroupSums];
#pragma unroll
  for (uint32_t i = 0; i < 2 * kGroupSums; ++i) apart[i / 2 % 2 * kGroupSums + i / 4 * 2 + i % 2] = sums[i];
#pragma unroll
  for (uint32_t i = 0; i < 2 * kGroupSums; ++i) sums[i] = apart[i];
}

/// Gives such a matmul's two panels, from the first group.
template <class Context>
__device__ __forceinline__ void give_gated(Context& context, const float (&sums)[2 * kGroupSums]) {
#pragma unroll
  for (uint32_t first = 0; first < kGroupSums; first += kGroupSums / 2) {
    context.await_result();
    const uint32_t lane = ptx::opaque(context.lane());
    std::byte* const own =
        context.tile(0).data + lane * kLineBytes + (context.warp() ^ lane % kLineGranules) * kGranuleBytes;
#pragma unroll
    for (uint32_t row = 0; row < kPanelRows; row += kWarpSize) {
      const float* const some = &sums[first + row / 4];
      ptx::store_transposed_fragments(own + row * kLineBytes,
                                      {ptx::pack(some[0], some[1]), ptx::pack(some[2], some[3]),
                                       ptx::pack(some[4], some[5]), ptx::pack(some[6], some[7])});
    }
    context.give_tile();
  }
}

/// The loops over k, each of at least one step. A warp has two neighbouring bands of each panel of weights.
/// It releases a panel as soon as it has read it, so that more weights can be on their way.
///
/// No product may be in flight at the top of a loop. If one is, ptxas takes its operands to be live all
/// through the kernel, runs out of registers after a few such loops, and serialises every `wgmma`.
template <class Atom, class Run>
class PackedSteps {
 public:
  __device__ __forceinline__ PackedSteps(Run& run, uint32_t thread, float (&sums)[2 * kGroupSums])
      : run_(run),
        sums_(sums),
        lane_(ptx::kept(thread % kWarpSize)),
        top_(ptx::kept(thread / kWarpSize * 2 * sizeof(Atom))) {}

  __device__ __forceinline__ void run(const Matmul& uop, uint32_t warp) {
    const uint32_t panels = uop.weight_panels(), steps = uop.k / kAtomCols;
    if constexpr (Atom::kTerms != 1) {
      by_terms(panels, steps);
    } else if (uop.x_panels() == 2) {
      of_two_panels_of_x(steps, uop.gated, ptx::from_lane(0, warp));
    } else if (panels == 1) {
      of_one_panel(steps);
    } else {
      of_two_panels(steps);
    }
    ptx::pin(sums_);
  }

 private:
  /// While the tensor cores work on one panel, the warp widens the other.
  __device__ __forceinline__ void of_two_panels(uint32_t steps) {
    constexpr uint32_t kTiles = 3;
    const uint32_t x_or_second = lane_ % 2 * 2;
    run_.await(1);
    ptx::Lines x(run_.next().data);
    Operands first = read_next().widened(0, lane_);
    bool has_landed = false;
    clear_sums();
#pragma unroll 1
    while (true) {
      if (!ptx::all(has_landed)) [[unlikely]]
        run_.await(x_or_second);
      const Line<Atom> second = read_next();
      begin_line<kPanelRows>(first, x, sums_);
      run_.release(1 + lane_, lane_ < 2);
      has_landed = run_.has_landed(kTiles + 1);
      begin_line<kPanelRows>(second.widened(0, lane_), x, sums_ + kGroupSums);
      if (--steps == 0) [[unlikely]]
        return end_step(kTiles);
      if (!ptx::all(has_landed)) [[unlikely]]
        run_.await(kTiles + 1);
      x = ptx::Lines(run_.next().data);
      ptx::await_products<1>();  // until then there are no registers to read into
      has_landed = run_.has_landed(kTiles + x_or_second);
      first = read_next().widened(0, lane_);
      pin(first);
      end_step(kTiles);
    }
  }

  /// Likewise with two steps in each iteration.
  __device__ __forceinline__ void of_one_panel(uint32_t steps) {
    constexpr uint32_t kTiles = 2;
    const uint32_t next_step = kTiles + lane_ % kTiles;
    run_.await(lane_ % kTiles);
    ptx::Lines x(run_.next().data);
    Operands first = read_next().widened(0, lane_);
    clear_sums();
#pragma unroll 1
    while (true) {
      bool has_landed = run_.has_landed(next_step);
      begin_line<kPanelRows>(first, x, sums_);
      run_.release(1, lane_ == 0);
      if (--steps == 0) [[unlikely]]
        return end_step(kTiles);
      if (!ptx::all(has_landed)) [[unlikely]]
        run_.await(next_step);
      x = ptx::Lines(run_.next().data);
      const Line<Atom> second = read_next();
      has_landed = run_.has_landed(kTiles + next_step);
      begin_line<kPanelRows>(second.widened(0, lane_), x, sums_);
      ptx::await_products<1>();
      run_.release(lane_ * (kTiles + 1), lane_ < 2);  // the first step's x, and the second's weights
      run_.pass(kTiles);
      if (--steps == 0) [[unlikely]]
        return end_step(kTiles);
      if (!ptx::all(has_landed)) [[unlikely]]
        run_.await(next_step);
      x = ptx::Lines(run_.next().data);
      first = read_next().widened(0, lane_);
      pin(first);
      end_step(kTiles);
    }
  }

  /// While one warpgroup widens its weights, the tensor cores work for the other. A warp has a band of each
  /// tile of weights if they are `gated`, and otherwise two bands of one.
  __device__ __forceinline__ void of_two_panels_of_x(uint32_t steps, bool gated, uint32_t warp) {
    constexpr uint32_t kTiles = 4, kX = 2, kTileWarps = kComputeWarps / 2;
    const uint32_t top = (gated ? warp : warp % kTileWarps * 2) * sizeof(Atom);
    const uint32_t bottom = gated ? top : top + sizeof(Atom), odd = lane_ % 2;
    const bool is_top_second = !gated && warp >= kTileWarps, is_bottom_second = gated || is_top_second;
    const auto read = [&] {
      const Tile first = run_.next(), second = run_.next();
      return Line<Atom>(
          {(is_top_second ? second : first).data + top, (is_bottom_second ? second : first).data + bottom},
          lane_);
    };
    run_.await(odd);
    Operands weights = read().widened(0, lane_);
    run_.release(lane_, lane_ < 2);
    bool has_landed = false;
    clear_sums();
#pragma unroll 1
    while (true) {
      if (!ptx::all(has_landed)) [[unlikely]]
        run_.await(kX + odd);
      begin_line<kPanelRows>(weights, ptx::Lines(run_.next().data), sums_);
      has_landed = run_.has_landed(kTiles + odd);
      begin_line<kPanelRows>(weights, ptx::Lines(run_.next().data), sums_ + kGroupSums);
      if (--steps == 0) [[unlikely]] {
        ptx::await_products<0>();
        run_.release(kX + lane_, lane_ < 2);
        return run_.pass(kTiles);
      }
      if (!ptx::all(has_landed)) [[unlikely]]
        run_.await(kTiles + odd);
      const Line<Atom> upcoming = read();
      ptx::await_products<1>();
      run_.release(lane_ == 0 ? kX : kTiles - 1 + lane_, lane_ < 3);  // the first x, and the next weights
      has_landed = run_.has_landed(kTiles + kX + odd);
      ptx::await_products<0>();
      run_.release(kX + 1, lane_ == 0);
      run_.pass(kTiles);
      weights = upcoming.widened(0, lane_);
    }
  }

  /// Each weight takes several products, behind which the other warpgroup's widening hides.
  __device__ __forceinline__ void by_terms(uint32_t panels, uint32_t steps) {
    clear_sums();
#pragma unroll 1
    do {
      run_.await(min(lane_, panels));
      const ptx::Lines x(run_.next().data);
#pragma unroll
      for (uint32_t panel = 0; panel < 2; ++panel) {
        if (panel == panels) break;
        const Line<Atom> line = read_next();
#pragma unroll 1
        for (uint32_t term = 0; term < Atom::kTerms; ++term) {
          begin_line<kPanelRows>(line.widened(term, lane_), x, sums_ + panel * kGroupSums);
          ptx::await_products<0>();
        }
      }
      run_.release(1 + lane_, lane_ < panels);
      end_step(1 + panels);
    } while (--steps != 0);
  }

  __device__ __forceinline__ Line<Atom> read_next() {
    const std::byte* const top = run_.next().data + top_;
    return {{top, top + sizeof(Atom)}, lane_};
  }

  __device__ __forceinline__ static void pin(Operands& weights) {
#pragma unroll
    for (ptx::Fragments& operand : weights.at) ptx::pin(operand);
  }

  /// Until here the sums take no registers.
  __device__ __forceinline__ void clear_sums() {
#pragma unroll
    for (uint32_t i = 0; i < 2 * kGroupSums; ++i) sums_[i] = 0;
    ptx::pin(sums_);
    ptx::begin_products();
  }

  /// Releases the step's x, which is the last of its tiles to be held.
  __device__ __forceinline__ void end_step(uint32_t tiles) {
    ptx::await_products<0>();
    run_.release(0, lane_ == 0);
    run_.pass(tiles);
  }

  Run& run_;
  float (&sums_)[2 * kGroupSums];
  uint32_t lane_, top_;
};

template <class Context>
__device__ __forceinline__ void run_packed_steps(Context& context, const Matmul& uop,
                                                 float (&sums)[2 * kGroupSums]) {
  using Run = typename Context::TileRun;
  Run run(context);
  const bool is_known = formats::AllAtoms::visit(uop.encoding, [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
    PackedSteps<Atom, Run>(run, context.thread(), sums).run(uop, context.warp());
  });
  if (!is_known) __builtin_unreachable();
  run.end();
}

}  // namespace headrace::ops
