// A matmul of packed weights. Those are widened in registers, from where `wgmma` takes only its first
// operand. So the operands trade places, and the sums are the result's transpose: a warp has 16 of its
// columns, for all 128 rows. The warps together have one *group* of columns, and a thread keeps the sums of
// up to two groups.
#pragma once

#include <cstdint>

#include "ops/gpu_panels.cuh"
#include "ops/gpu_weights.cuh"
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

/// As walk_panels(), for transposed sums. A warp passes over the panels in which it has no columns.
template <bool kGives, DType kType, class Context>
__device__ __forceinline__ void walk_columns(Context& context, float (&sums)[2 * kGroupSums], uint32_t cols) {
  using Columns = PanelColumns<kType>;
  constexpr uint32_t kPanels = Context::kWarps / Columns::kSharers;  // of a group
#pragma unroll
  for (uint32_t group = 0; group < 2; ++group) {
#pragma unroll 1
    for (uint32_t i = 0; i < kPanels && (group * kPanels + i) * panel(kType).cols < cols; ++i) {
      kGives ? context.await_result() : context.await_tiles(0, 1);
      if (ptx::all(context.warp() / Columns::kSharers == i)) {
        Columns(context.tile(0), context.warp(), ptx::opaque(context.lane()))
            .template exchange<kGives>(&sums[group * kGroupSums]);
      }
      kGives ? context.give_tile() : context.release_tiles(1);
    }
  }
}

/// A warp's operands for one step of one group.
struct Operands {
  ptx::Fragments at[kLineBytes / kStepBytes];
};

/// The branch on the encoding is here, since ptxas serialises every `wgmma` of a kernel that has a loop of
/// them for each encoding.
__device__ __forceinline__ Operands widen_group(Encoding encoding, const Tile& tile, uint32_t thread,
                                                uint32_t term) {
  LanePairs weights[2];
  const bool is_known = formats::AllAtoms::visit(encoding, [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
    const uint32_t own = ptx::opaque(thread), lane = own % kWarpSize;
    const Atom* const atoms = atoms_of<Atom>(tile) + own / kWarpSize * 2;
    const typename Atom::Share shares[2] = {atoms[0].share(lane), atoms[1].share(lane)};
    widen<Atom>(shares, term, lane, weights);
  });
  if (!is_known) __builtin_unreachable();
  Operands operands;
#pragma unroll
  for (uint32_t i = 0; i < kLineBytes / kStepBytes; ++i)
    operands.at[i] = operand_of(weights[0], weights[1], 2 * i, 2 * i + 1);
  return operands;
}

__device__ __forceinline__ void begin_group(Operands weights, ptx::Lines x, float* sums) {
#pragma unroll
  for (ptx::Fragments& operand : weights.at) ptx::pin(operand);
  ptx::begin_products();
#pragma unroll
  for (uint32_t i = 0; i < kLineBytes / kStepBytes; ++i)
    ptx::multiply<kPanelRows, 0>(sums, weights.at[i], x.after(i * kStepBytes).descriptor());
  ptx::commit_products();
}

/// While the tensor cores work on one group, the warp widens the next.
template <class Context>
__device__ __forceinline__ void run_packed_steps(Context& context, const Matmul& uop,
                                                 float (&sums)[2 * kGroupSums]) {
  const uint32_t tiles = 1 + uop.weight_panels(), thread = ptx::kept(context.thread());
  const uint32_t last_term = uop.encoding == Encoding::kF16 ? 1 : 0;  // each term of a step is an iteration
  uint32_t left = uop.k / kAtomCols << last_term;
  context.await_tiles(0, tiles);
  Operands first = widen_group(uop.encoding, context.tile(1), thread, left & last_term);
  ptx::pin(sums);
#pragma unroll 1
  do {
    const ptx::Lines x(context.tile(0).data);
    begin_group(first, x, sums);
    const bool has_landed = context.have_landed(tiles, tiles);
    if (tiles == 3) {
      begin_group(widen_group(uop.encoding, context.tile(2), thread, left & last_term), x, sums + kGroupSums);
      ptx::await_products<1>();
    } else {
      ptx::await_products<0>();
    }
    left -= 1;
    const uint32_t spent = (left & last_term) == 0 ? tiles : 0;
    // After the last step, the warp widens its weights once more, in place of a branch.
    const uint32_t next = left == 0 ? 0 : spent;
    if (!ptx::all(has_landed || next == 0)) context.await_tiles(next, tiles);
    const Operands upcoming = widen_group(uop.encoding, context.tile(next + 1), thread, left & last_term);
    ptx::await_products<0>();
    first = upcoming;
    context.release_tiles(spent);
  } while (left != 0);
  ptx::pin(sums);
}

}  // namespace headrace::ops
