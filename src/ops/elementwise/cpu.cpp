#include <cstring>

#include "formats/numbers.h"
#include "isa/cpu_handler.h"
#include "ops/elementwise/op.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/elementwise/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

using Variant = ops::Elementwise::Variant;

using Run = Vectors<kLongRun>;

HWY_INLINE Run apply(Variant variant, ops::Activation activation, const Run& a, const Run& b) {
  switch (variant) {
    case Variant::kAdd:
      return vectors_of<kLongRun>([&](uint32_t i) HWY_ATTR { return hn::Add(a.at[i], b.at[i]); });
    case Variant::kMul:
      return vectors_of<kLongRun>([&](uint32_t i) HWY_ATTR { return hn::Mul(a.at[i], b.at[i]); });
    case Variant::kSwiglu:
      return vectors_of<kLongRun>([&](uint32_t i)
                                      HWY_ATTR { return activate(activation, a.at[i], b.at[i]); });
    default: return a;
  }
}

void map_row(Variant variant, ops::Activation activation, Matrix out, Matrix a, Matrix b, uint32_t cols) {
  for (uint32_t col = 0; col < cols; col += Run::kSize) {
    store_run(apply(variant, activation, load_run<kLongRun>(a, col, cols), load_run<kLongRun>(b, col, cols)),
              out, col, cols);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(map_row);

namespace {

/// One of the two is fp8.
void convert_row(const Matrix& out, const Matrix& a, uint32_t cols) {
  if (out.dtype == DType::kFp8) {
    for (uint32_t col = 0; col < cols; ++col) out.row<uint8_t>(0)[col] = formats::to_fp8(a.get(col));
  } else {
    for (uint32_t col = 0; col < cols; ++col) out.set(col, formats::from_fp8(a.row<uint8_t>(0)[col]));
  }
}

}  // namespace

void run(const ops::Elementwise& uop, Context& context) {
  const Matrix out = context.at(uop.out);
  const Matrix a = context.at(uop.a);
  const Matrix b = uop.variant == ops::Elementwise::kCopy ? a : context.at(uop.b);
  for (uint32_t row = 0; row < uop.rows; ++row) {
    if (uop.variant == ops::Elementwise::kCopy && out.dtype == a.dtype) {
      std::memmove(out.row<void>(row), a.row<void>(row), size_t{uop.cols} * bytes_of(a.dtype));
    } else if (uop.has_fp8()) {
      convert_row(out.from(row, 0), a.from(row, 0), uop.cols);
    } else {
      HWY_DYNAMIC_DISPATCH(map_row)(uop.variant, uop.activation, out.from(row, 0), a.from(row, 0),
                                    b.from(row, 0), uop.cols);
    }
  }
}

}  // namespace headrace::cpu
#endif
