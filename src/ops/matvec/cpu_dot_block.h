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

/// totals[i] = the sum of the lanes of vectors[i]. Each round adds neighbouring lanes of two vectors into
/// one, which takes a third of the work of summing each vector by itself.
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

/// The dot products of kRows rows of x with kCount rows of weights, in registers.
template <uint32_t kRows, uint32_t kCount>
class DotBlock {
 public:
  HWY_INLINE DotBlock() {
    HWY_UNROLL(16)
    for (Vector& partial : partials_) partial = hn::Zero(kF32);
  }

  /// Adds the kStep columns from `col` of row `j` of the weights.
  HWY_INLINE void add(const WideRows& x, uint32_t j, uint32_t col, const Step& weights) {
    HWY_UNROLL(4)
    for (uint32_t i = 0; i < kRows; ++i) {
      const float* wide = x.slice(i, 1).data + col;
      Vector& partial = partials_[i * kCount + j];
      partial = hn::MulAdd(weights.even, hn::Load(kF32, wide), partial);
      partial = hn::MulAdd(weights.odd, hn::Load(kF32, wide + kLanes), partial);
    }
  }

  HWY_INLINE void add_to(const Matrix& sums) const {
    constexpr hn::CappedTag<float, std::min(kCount, kLanes)> kRun;
    float totals[round_up(kRows * kCount, kLanes)];
    total_lanes<kRows * kCount>(partials_, totals);
    HWY_UNROLL(16)
    for (uint32_t i = 0; i < kRows * kCount; i += hn::MaxLanes(kRun)) {
      float* to = sums.row<float>(i / kCount) + i % kCount;
      hn::StoreU(hn::Add(hn::LoadU(kRun, to), hn::LoadU(kRun, totals + i)), kRun, to);
    }
  }

 private:
  Vector partials_[kRows * kCount];
};

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
