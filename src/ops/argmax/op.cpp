#include "ops/argmax/op.h"

#include <algorithm>
#include <cmath>

#include "graph/op.h"
#include "ops/apply/op.h"

namespace headrace::ops {

Value Argmax::add(Call& call) {
  call.expect({"a"}, {});
  const Shape shape = call.graph[call.inputs[0]].shape;
  expect_floats("argmax", call.graph[call.inputs[0]], DType::kF32);

  Op op{.name = "argmax",
        .reaches = {Reach::kWindow},
        .grain = {.bytes = uint64_t{4} * shape.cols, .heavy = true}};
  op.evaluate = [](Matrices in, const Matrix& out) {
    const auto is_less = [](float x, float y) { return x < y || (std::isnan(y) && !std::isnan(x)); };
    for (uint32_t row = 0; row < out.rows; ++row) {
      const std::span<const float> own(&in[0](row, 0), in[0].cols);
      out(row, 0) =
          bits_as<float>(static_cast<int32_t>(std::ranges::max_element(own, is_less) - own.begin()));
    }
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    Argmax uop{.rows = region.rows, .cols = shape.cols};
    uop.a = lowering.operand(0, {region.row, region.rows, 0, shape.cols});
    uop.out = lowering.result();
    return lowering.compute(uop);
  };
  return call.graph.add(op, call.inputs, {DType::kI32, shape.rows, 1});
}

}  // namespace headrace::ops
