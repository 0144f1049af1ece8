// The running sums of a matvec, which fix the order of the additions for every encoding. Highway includes
// this once for each target that it compiles.
#if defined(HEADRACE_OPS_MATVEC_CPU_DOT_BLOCK_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_OPS_MATVEC_CPU_DOT_BLOCK_H
#undef HEADRACE_OPS_MATVEC_CPU_DOT_BLOCK_H
#else
#define HEADRACE_OPS_MATVEC_CPU_DOT_BLOCK_H
#endif

#include <algorithm>

#include "ops/cpu_weights.h"
#include "ops/matvec/cpu_dots.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

/// Sums each run of kRunLanes lanes of the vectors, in order. Each round adds neighbouring lanes of two
/// vectors into one, which takes a third of the work of summing each vector by itself.
template <uint32_t kCount, uint32_t kRunLanes = kLanes>
HWY_INLINE void total_lanes(const Vector* vectors, float* totals) {
  if constexpr (kRunLanes == 1) {
    for (uint32_t i = 0; i < kCount; ++i) hn::StoreU(vectors[i], kF32, totals + size_t{i} * kLanes);
  } else {
#if HWY_TARGET != HWY_SCALAR
    Vector merged[ceil_div(kCount, 2U)];
    HWY_UNROLL(16)
    for (uint32_t i = 0; i < kCount; i += 2) {
      const Vector low = vectors[i];
      const Vector high = vectors[std::min(i + 1, kCount - 1)];
      merged[i / 2] = hn::Add(hn::ConcatEven(kF32, high, low), hn::ConcatOdd(kF32, high, low));
    }
    total_lanes<ceil_div(kCount, 2U), kRunLanes / 2>(merged, totals);
#endif
  }
}

/// The dot products of kRows rows of x with kCount rows of weights, in registers. Each has kRunLanes
/// neighbouring lanes of a vector.
template <uint32_t kRows, uint32_t kCount, uint32_t kRunLanes = kLanes>
class DotBlock {
 public:
  static constexpr uint32_t kVectors = kCount * kRunLanes / kLanes;  // for each row of x

  HWY_INLINE DotBlock() {
    HWY_UNROLL(16)
    for (Vector& partial : partials_) partial = hn::Zero(kF32);
  }

  HWY_INLINE Vector& of(uint32_t row, uint32_t vector) { return partials_[row * kVectors + vector]; }

  /// Adds the kStep columns from `col` of row `j` of the weights.
  HWY_INLINE void add(const WideRows& x, uint32_t j, uint32_t col, const Step& weights) {
    HWY_UNROLL(4)
    for (uint32_t i = 0; i < kRows; ++i) {
      const float* wide = x.slice(i, 1).data + col;
      Vector& partial = of(i, j);
      partial = hn::MulAdd(weights.even, hn::Load(kF32, wide), partial);
      partial = hn::MulAdd(weights.odd, hn::Load(kF32, wide + kLanes), partial);
    }
  }

  HWY_INLINE void scale(float factor) {
    HWY_UNROLL(16)
    for (Vector& partial : partials_) partial = hn::Mul(partial, hn::Set(kF32, factor));
  }

  HWY_INLINE void add_to(const Matrix& sums) const {
    constexpr hn::CappedTag<float, std::min(kCount, kLanes)> kRun;
    float totals[round_up(kRows * kCount, kLanes)];
    total_lanes<kRows * kVectors, kRunLanes>(partials_, totals);
    HWY_UNROLL(16)
    for (uint32_t i = 0; i < kRows * kCount; i += hn::MaxLanes(kRun)) {
      float* to = sums.row<float>(i / kCount) + i % kCount;
      hn::StoreU(hn::Add(hn::LoadU(kRun, to), hn::LoadU(kRun, totals + i)), kRun, to);
    }
  }

 private:
  Vector partials_[kRows * kVectors];
};

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
