#include "ops/matvec/cpu_packed.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matvec/cpu_packed.cpp"
#include <hwy/foreach_target.h>

#include "ops/matvec/cpu_dot_block.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

constexpr uint32_t kCacheLineBytes = 64;

/// One pass over a tile, for kRows rows of x. It prefetches from `upcoming` what it reads of the tile.
template <class Atom, uint32_t kRows>
HWY_NOINLINE void add_pass(WideRows x, Matrix weights, uint32_t count, Matrix sums,
                           const std::byte* upcoming) {
  constexpr uint32_t kCount = std::min(kAccumulators / kRows, kAtomRows),
                     kRowBytes = sizeof(Atom) / kAtomRows;
  for (uint32_t row = 0; row < count; row += kCount) {
    const std::byte* band = weights.atom(row, 0);
    const auto* atom = reinterpret_cast<const Atom*>(band);
    const uint32_t first = row % kAtomRows;
    const std::byte* ahead =
        upcoming + (band - weights.data) + size_t{first} * kRowBytes * (x.cols / kAtomCols);
    DotBlock<kRows, kCount> block;
    for (uint32_t col = 0; col < x.cols; col += kAtomCols, ++atom, ahead += size_t{kCount} * kRowBytes) {
      HWY_UNROLL(8)
      for (uint32_t byte = 0; byte < kCount * kRowBytes; byte += kCacheLineBytes) prefetch(ahead + byte);
      HWY_UNROLL(4)
      for (uint32_t step = 0; step < kAtomCols; step += kStep) {
        HWY_UNROLL(8)
        for (uint32_t j = 0; j < kCount; ++j) block.add(x, j, col + step, widen_step(*atom, first + j, step));
      }
    }
    block.add_to(sums.from(0, row));
  }
}

/// Passes of kRows rows of x, and then smaller ones for the rest. Only the first needs to prefetch.
template <class Atom, uint32_t kRows = 4>
void add_passes(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                const std::byte* upcoming) {
  uint32_t row = 0;
  for (; row + kRows <= x.rows; row += kRows, upcoming = weights.data)
    add_pass<Atom, kRows>(x.slice(row, kRows), weights, count, sums.from(row, 0), upcoming);
  if constexpr (kRows > 1)
    add_passes<Atom, kRows / 2>(x.slice(row, x.rows - row), weights, count, sums.from(row, 0), upcoming);
}

void add_packed_tile(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                     const std::byte* upcoming) {
  formats::AllAtoms::visit(weights.encoding, [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
    add_passes<Atom>(x, weights, count, sums, upcoming);
  });
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(add_packed_tile);

void add_packed_dots(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                     const std::byte* upcoming) {
  HWY_DYNAMIC_DISPATCH(add_packed_tile)(x, weights, count, sums,
                                        upcoming != nullptr ? upcoming : weights.data);
}

}  // namespace headrace::cpu
#endif
