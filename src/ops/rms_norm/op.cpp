#include "ops/rms_norm/op.h"

#include <cmath>

#include "graph/op.h"

namespace headrace::ops {

Value rms_norm(Graph& graph, Value x, Value weight, float eps, DType result) {
  expect_floats("rms_norm", graph[x], result);
  expect_floats("rms_norm", graph[weight], result);
  const Shape shape{result, graph[x].shape.rows, graph[x].shape.cols};
  const uint32_t group = graph[weight].shape.cols;
  expect_shape("rms_norm", graph[weight], {graph[weight].shape.dtype, 1, group});
  require(group == shape.cols || (shape.cols % group == 0 && group % 8 == 0),
          "rms_norm: `{}` has {} columns; expected {}, or a multiple of 8 that divides it",
          graph[weight].name, group, shape.cols);

  Op op{.name = "rms_norm",
        .attributes = {{"eps", eps}},
        .reaches = {Reach::kPointwise, Reach::kWindow},
        .grain = {.cols = round_up(group, 8U), .bytes = uint64_t{4} * group}};
  op.evaluate = [=](Matrices in, const Matrix& out) {
    for (uint32_t row = 0; row < out.rows; ++row) {
      for (uint32_t start = 0; start < out.cols; start += group) {
        float squares = 0;
        for (uint32_t i = 0; i < group; ++i) squares += in[0](row, start + i) * in[0](row, start + i);
        const float scale = 1 / std::sqrt(squares / static_cast<float>(group) + eps);
        for (uint32_t i = 0; i < group; ++i)
          out(row, start + i) = in[0](row, start + i) * scale * in[1](0, i);
      }
    }
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    RmsNorm uop{.rows = region.rows, .cols = region.cols, .group = group, .eps = eps};
    uop.weight = lowering.operand(1, {0, 1, 0, group});
    std::tie(uop.x, uop.out) = lowering.operand_and_result(0);
    uop.scratch = lowering.scratch(kRmsNormScratchBytes);
    return lowering.compute(uop);
  };
  return graph.add(op, {x, weight}, shape);
}

}  // namespace headrace::ops
