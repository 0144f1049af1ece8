#include "ops/elementwise/cpu.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/elementwise/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector apply(Opcode opcode, Vector a, Vector b) {
  switch (opcode) {
    case Opcode::kAdd: return hn::Add(a, b);
    case Opcode::kMul: return hn::Mul(a, b);
    case Opcode::kSwiglu: return hn::Mul(hn::Div(a, hn::Add(hn::Set(kF32, 1.0F), exp(hn::Neg(a)))), b);
    default: return a;
  }
}

void map_row(Opcode opcode, Matrix out, Matrix a, Matrix b, uint32_t cols) {
  for (uint32_t col = 0; col < cols; col += kLanes) {
    store(apply(opcode, load(a, col, cols), load(b, col, cols)), out, col, cols);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(map_row);

void elementwise(Opcode opcode, const ComputeFields& fields, Context& context) {
  const Matrix out = context.at(fields.out);
  const Matrix a = context.at(fields.a);
  const Matrix b = opcode == Opcode::kCopy ? a : context.at(fields.b);
  for (uint32_t row = 0; row < fields.rows; ++row) {
    if (opcode == Opcode::kCopy && out.dtype == a.dtype) {
      std::memmove(out.row<void>(row), a.row<void>(row), size_t{fields.cols} * bytes_of(a.dtype));
    } else {
      HWY_DYNAMIC_DISPATCH(map_row)(opcode, out.from(row, 0), a.from(row, 0), b.from(row, 0), fields.cols);
    }
  }
}

}  // namespace headrace::cpu
#endif
