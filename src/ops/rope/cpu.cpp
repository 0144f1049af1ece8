#include "ops/rope/cpu.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rope/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

/// Angles grow to the context's length, and Highway's sine is good only to 39,000.
HWY_INLINE float within_half_a_turn(double angle) {
  constexpr double kTurn = 2 * std::numbers::pi;
  constexpr double kNoFraction = 0x1.8p52;  // adding it rounds to a whole number, in code that vectorises
  return static_cast<float>(angle - (angle * (1 / kTurn) + kNoFraction - kNoFraction) * kTurn);
}

void rotate_row(const Matrix& out, const Matrix& x, uint32_t cols, uint32_t head, float position,
                const Matrix& frequencies) {
  const uint32_t half = head / 2;
  for (uint32_t pair = 0; pair < half; pair += kLanes) {
    float angles[kLanes];
    hn::StoreU(hn::Mul(hn::Set(kF32, position), load(frequencies, pair, half)), kF32, angles);
    for (float& angle : angles) angle = within_half_a_turn(angle);
    const Vector cos = hn::Cos(kF32, hn::LoadU(kF32, angles));
    const Vector sin = hn::Sin(kF32, hn::LoadU(kF32, angles));
    for (uint32_t col = 0; col < cols; col += head) {
      const Vector low = load(x.from(0, col), pair, half);
      const Vector high = load(x.from(0, col + half), pair, half);
      store(hn::NegMulAdd(high, sin, hn::Mul(low, cos)), out.from(0, col), pair, half);
      store(hn::MulAdd(low, sin, hn::Mul(high, cos)), out.from(0, col + half), pair, half);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(rotate_row);

void rope(const ComputeFields& fields, Context& context) {
  const auto rotate = HWY_DYNAMIC_DISPATCH(rotate_row);
  const Matrix out = context.at(fields.out);
  const Matrix x = context.at(fields.a);
  const Matrix frequencies = context.at(fields.c);
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const auto position = static_cast<float>(*context.at(fields.b).row<int32_t>(row));
    rotate(out.from(row, 0), x.from(row, 0), fields.cols, fields.depth, position, frequencies);
  }
}

}  // namespace headrace::cpu
#endif
