#include "ops/matmul/cpu_blocks.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/matmul/cpu_blocks.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_weights.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

constexpr uint32_t kVectors = kAccumulators / kSumsAtOnce;

template <class Atom>
void widen_atoms(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride) {
  for (uint32_t row = 0; row < rows; ++row) {
    const auto* atoms = reinterpret_cast<const Atom*>(from.atom(row, 0));
    for (uint32_t col = 0; col < cols; col += kStep) {
      Step step = widen_step(atoms[col / kAtomCols], row % kAtomRows, col % kAtomCols);
      if constexpr (requires { Atom::kGroup; })  // it is quantised
        step = {even_of(bf16_bits(step.even)), even_of(bf16_bits(step.odd))};
      hn::StoreInterleaved2(step.even, step.odd, kF32, to + row * stride + col);
    }
  }
}

void widen_each_row(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride) {
  const auto widen_packed = [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
    widen_atoms<Atom>(from, rows, cols, to, stride);
  };
  if (formats::AllAtoms::visit(from.encoding, widen_packed)) return;
  for (uint32_t row = 0; row < rows; ++row) {
    for (uint32_t col = 0; col < cols; col += kLanes)
      hn::StoreU(load(from.from(row, 0), col, cols), kF32, to + row * stride + col);
  }
}

/// For kSumsAtOnce sums, and kVectors vectors of each from `row` on, which stay in registers.
HWY_INLINE void add_in_registers(Column* sums, Factors factors, const Column* terms, uint32_t term_count,
                                 uint32_t row) {
  const auto sum_at = [&](uint32_t i) { return &sums[i / kVectors].rows[row + i % kVectors * kLanes]; };
  Vector partials[kAccumulators];
  HWY_UNROLL(16)
  for (uint32_t i = 0; i < kAccumulators; ++i) partials[i] = hn::Load(kF32, sum_at(i));
  for (uint32_t j = 0; j < term_count; ++j, factors.data += factors.term_stride) {
    HWY_UNROLL(16)
    for (uint32_t i = 0; i < kAccumulators; ++i) {
      partials[i] = hn::MulAdd(hn::Set(kF32, factors.data[i / kVectors * factors.sum_stride]),
                               hn::Load(kF32, &terms[j].rows[row + i % kVectors * kLanes]), partials[i]);
    }
  }
  HWY_UNROLL(16)
  for (uint32_t i = 0; i < kAccumulators; ++i) hn::Store(partials[i], kF32, sum_at(i));
}

void add_all_products(Column* sums, uint32_t count, Factors factors, const Column* terms, uint32_t term_count,
                      uint32_t rows) {
  for (uint32_t row = 0; row < rows; row += kVectors * kLanes) {
    for (uint32_t i = 0; i < count; i += kSumsAtOnce) {
      add_in_registers(sums + i,
                       {factors.data + i * factors.sum_stride, factors.sum_stride, factors.term_stride},
                       terms, term_count, row);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(widen_each_row);
HWY_EXPORT(add_all_products);

void widen_block(const Matrix& from, uint32_t rows, uint32_t cols, float* to, size_t stride) {
  HWY_DYNAMIC_DISPATCH(widen_each_row)(from, rows, cols, to, stride);
}

void to_columns(const Matrix& from, uint32_t rows, uint32_t cols, Column* to) {
  // A cache line of each column at a time, since a whole row's elements would share a few sets of the cache.
  constexpr uint32_t kRows = 16, kCols = kLineBytes / 2;
  float wide[kRows][kCols] = {};
  for (uint32_t row = 0; row < rows; row += kRows) {
    widen_block(from.from(row, 0), std::min(kRows, rows - row), cols, wide[0], kCols);
    for (uint32_t col = 0; col < cols; ++col) {
      for (uint32_t i = 0; i < kRows; ++i) to[col].rows[row + i] = wide[i][col];
    }
  }
}

void from_columns(const Column* from, uint32_t rows, uint32_t cols, const Matrix& to) {
  for (uint32_t row = 0; row < rows; ++row) {
    const Matrix own = to.from(row, 0);
    for (uint32_t col = 0; col < cols; ++col) own.set(col, from[col].rows[row]);
  }
}

void add_products(Column* sums, uint32_t count, Factors factors, const Column* terms, uint32_t term_count,
                  uint32_t rows) {
  HWY_DYNAMIC_DISPATCH(add_all_products)(sums, count, factors, terms, term_count, rows);
}

}  // namespace headrace::cpu
#endif
