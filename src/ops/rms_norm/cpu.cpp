#include <cmath>

#include "isa/cpu_handler.h"
#include "ops/rms_norm/op.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/rms_norm/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

void normalize_group(Matrix out, Matrix x, Matrix weight, uint32_t group, float eps) {
  Vector squares = hn::Zero(kF32);
  for (uint32_t col = 0; col < group; col += kLanes) {
    const Vector values = load(x, col, group);
    squares = hn::MulAdd(values, values, squares);
  }
  const Vector scale = hn::Set(kF32, 1 / std::sqrt(sum_of(squares) / static_cast<float>(group) + eps));
  for (uint32_t col = 0; col < group; col += kLanes) {
    store(hn::Mul(hn::Mul(load(x, col, group), scale), load(weight, col, group)), out, col, group);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(normalize_group);

void run(const ops::RmsNorm& uop, Context& context) {
  const auto normalize = HWY_DYNAMIC_DISPATCH(normalize_group);
  const Matrix out = context.at(uop.out);
  const Matrix x = context.at(uop.x);
  const Matrix weight = context.at(uop.weight);
  for (uint32_t row = 0; row < uop.rows; ++row) {
    for (uint32_t col = 0; col < uop.cols; col += uop.group) {
      normalize(out.from(row, col), x.from(row, col), weight, uop.group, uop.eps);
    }
  }
}

}  // namespace headrace::cpu
#endif
