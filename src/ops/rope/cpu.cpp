#include "ops/rope/cpu.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rope/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

void rotate_row(Matrix out, Matrix x, uint32_t cols, uint32_t head, float position,
                const float* frequencies) {
  const uint32_t half = head / 2;
  for (uint32_t pair = 0; pair < half; pair += kLanes) {
    // Angles reach the context's length, which is past the range of Highway's sine. All heads share them.
    float cosines[kLanes] = {};
    float sines[kLanes] = {};
    for (uint32_t lane = 0; lane < kLanes && pair + lane < half; ++lane) {
      const float angle = position * frequencies[pair + lane];
      cosines[lane] = std::cos(angle);
      sines[lane] = std::sin(angle);
    }
    const Vector cos = hn::LoadU(kF32, cosines);
    const Vector sin = hn::LoadU(kF32, sines);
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
  const float* frequencies = context.at(fields.c).row<float>(0);
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const auto position = static_cast<float>(*context.at(fields.b).row<int32_t>(row));
    rotate(out.from(row, 0), x.from(row, 0), fields.cols, fields.depth, position, frequencies);
  }
}

}  // namespace headrace::cpu
#endif
