// Float32 vectors for the CPU handlers. Highway includes this once for each target that it compiles.
#if defined(HEADRACE_OPS_CPU_VECTORS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_OPS_CPU_VECTORS_H
#undef HEADRACE_OPS_CPU_VECTORS_H
#else
#define HEADRACE_OPS_CPU_VECTORS_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "isa/cpu_handler.h"
#include "ops/elementwise/activation.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;
using Words = hn::Vec<hn::Rebind<uint32_t, Floats>>;

constexpr Floats kF32;
constexpr hn::Rebind<uint32_t, Floats> kU32;
constexpr hn::Rebind<int32_t, Floats> kI32;
constexpr hn::Rebind<uint16_t, Floats> kU16;
constexpr uint32_t kLanes = hn::MaxLanes(kF32);

/// Half of the vector registers: the running sums that an inner loop can keep without spilling.
constexpr uint32_t kAccumulators = kLanes == 16 ? 16 : 8;

HWY_INLINE Vector load_bf16(const uint16_t* from) {
  return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kU32, hn::LoadU(kU16, from))));
}

/// Rounds as to_bf16() does, into the low half of each lane. Highway's own demotion truncates in some
/// versions.
HWY_INLINE Words bf16_bits(Vector values) {
  const auto bits = hn::BitCast(kU32, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(kU32, 0x7FFF)), odd));
  return hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(values)), hn::Set(kU32, 0x7FFF), rounded);
}

HWY_INLINE void store_bf16(Vector values, uint16_t* to) {
  hn::StoreU(hn::DemoteTo(kU16, hn::BitCast(kI32, bf16_bits(values))), kU16, to);
}

/// Consecutive vectors. A loop over these branches on a type or on a row's end only once for them all.
template <uint32_t kCount>
struct Vectors {
  static constexpr uint32_t kSize = kCount * kLanes;
  Vector at[kCount];
};

constexpr uint32_t kLongRun = kLanes == 1 ? 1 : 4;

/// Those that `each(i)` gives.
template <uint32_t kCount>
HWY_INLINE Vectors<kCount> vectors_of(auto each) {
  Vectors<kCount> run;
  HWY_UNROLL(4)
  for (uint32_t i = 0; i < kCount; ++i) run.at[i] = each(i);
  return run;
}

/// The elements from `col` on in the first row of a bf16 or f32 matrix, with zeros from `end` on.
template <uint32_t kCount>
HWY_INLINE Vectors<kCount> load_run(const Matrix& matrix, uint32_t col, uint32_t end) {
  constexpr size_t kSize = Vectors<kCount>::kSize;
  Matrix from = matrix.from(0, col);
  float tail[kSize];
  if (HWY_UNLIKELY(end - col < kSize)) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kSize; i += kLanes) hn::StoreU(hn::Zero(kF32), kF32, tail + i);
    std::memcpy(tail, from.data, size_t{end - col} * bytes_of(from.dtype));
    from.data = reinterpret_cast<std::byte*>(tail);
  }
  if (from.dtype == DType::kBf16)
    return vectors_of<kCount>([&](size_t i)
                                  HWY_ATTR { return load_bf16(from.row<uint16_t>(0) + i * kLanes); });
  return vectors_of<kCount>([&](size_t i)
                                HWY_ATTR { return hn::LoadU(kF32, from.row<float>(0) + i * kLanes); });
}

HWY_INLINE Vector load(const Matrix& matrix, uint32_t col, uint32_t end) {
  return load_run<1>(matrix, col, end).at[0];
}

/// Likewise, with minus infinity from `end` on.
HWY_INLINE Vector load_or_least(const Matrix& matrix, uint32_t col, uint32_t end) {
  const Vector values = load(matrix, col, end);
  return HWY_LIKELY(end - col >= kLanes)
             ? values
             : hn::IfThenElse(hn::FirstN(kF32, end - col), values, hn::Set(kF32, -INFINITY));
}

/// The reverse of load_run(). It writes nothing from `end` on.
template <uint32_t kCount>
HWY_INLINE void store_run(const Vectors<kCount>& run, const Matrix& matrix, uint32_t col, uint32_t end) {
  const Matrix to = matrix.from(0, col);
  const bool whole = end - col >= Vectors<kCount>::kSize;
  float tail[Vectors<kCount>::kSize];
  void* first = whole ? static_cast<void*>(to.data) : tail;
  if (to.dtype == DType::kBf16) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kCount; ++i) store_bf16(run.at[i], static_cast<uint16_t*>(first) + i * kLanes);
  } else {
    HWY_UNROLL(4)
    for (size_t i = 0; i < kCount; ++i) hn::StoreU(run.at[i], kF32, static_cast<float*>(first) + i * kLanes);
  }
  if (HWY_UNLIKELY(!whole)) std::memcpy(to.data, tail, size_t{end - col} * bytes_of(to.dtype));
}

HWY_INLINE void store(Vector values, const Matrix& matrix, uint32_t col, uint32_t end) {
  store_run<1>({{values}}, matrix, col, end);
}

/// e^x for every x. Highway's is defined only up to 104, and turns NaN into zero.
HWY_INLINE Vector exp(Vector x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(kF32, hn::Min(x, hn::Set(kF32, 100.0F))));
}

/// As ops::activate() does.
HWY_INLINE Vector activate(ops::Activation activation, Vector gate, Vector up) {
  const Vector one = hn::Set(kF32, 1);
  Vector logit = gate;
  if (activation == ops::Activation::kGeluTanh) {
    constexpr float kSlope = 1.5957691216F;
    const Vector cubic = hn::Mul(hn::Mul(hn::Set(kF32, kSlope * 0.044715F), gate), gate);
    logit = hn::Mul(hn::Add(hn::Set(kF32, kSlope), cubic), gate);
  } else if (activation == ops::Activation::kClampedSilu) {
    const Vector limit = hn::Set(kF32, ops::kClampedSiluLimit);
    gate = hn::IfThenElse(hn::Gt(gate, limit), limit, gate);
    up = hn::Add(hn::IfThenElse(hn::Gt(hn::Abs(up), limit), hn::CopySign(limit, up), up), one);
    logit = hn::Mul(hn::Set(kF32, ops::kClampedSiluSlope), gate);
  }
  if (activation == ops::Activation::kSigmoid) gate = one;
  return hn::Mul(hn::Div(gate, hn::Add(one, exp(hn::Neg(logit)))), up);
}

/// 2^x to 22 bits, in half of the time of exp(). It is zero below -126.5, and infinity above 127.5.
HWY_INLINE Vector quick_exp2(Vector x) {
  x = hn::IfThenElse(hn::Lt(x, hn::Set(kF32, -127)), hn::Set(kF32, -127),
                     hn::IfThenElse(hn::Gt(x, hn::Set(kF32, 128)), hn::Set(kF32, 128), x));
  // Adding this rounds to a whole number, and leaves the exponent's field of its power in the lowest bits.
  const Vector rounder = hn::Set(kF32, 0x1.8p23F + 127), rounded = hn::Add(x, rounder);
  const Vector fraction = hn::Sub(x, hn::Sub(rounded, rounder));
  Vector power = hn::MulAdd(hn::Set(kF32, 1.32647454e-3F), fraction, hn::Set(kF32, 9.67152142e-3F));
  power = hn::MulAdd(power, fraction, hn::Set(kF32, 5.55073378e-2F));
  power = hn::MulAdd(power, fraction, hn::Set(kF32, 0.24022242F));
  power = hn::MulAdd(power, fraction, hn::Set(kF32, 0.693146978F));
  power = hn::MulAdd(power, fraction, hn::Set(kF32, 1));
  return hn::Mul(power, hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, rounded))));
}

/// Into the second-level cache, since a whole tile would push the current one out of the first.
HWY_INLINE void prefetch(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

HWY_INLINE float sum_of(Vector values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }
HWY_INLINE float largest_of(Vector values) { return hn::GetLane(hn::MaxOfLanes(kF32, values)); }

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
