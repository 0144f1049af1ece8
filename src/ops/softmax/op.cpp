#include "ops/softmax/op.h"

#include <algorithm>
#include <cmath>

#include "graph/op.h"
#include "ops/general/op.h"

namespace headrace::ops {

Value softmax(Graph& graph, Value a, DType result) {
  constexpr uint32_t kLongestRow = 16384;
  expect_floats("softmax", graph[a], result);
  const Shape shape{result, graph[a].shape.rows, graph[a].shape.cols};
  if (shape.cols > kLongestRow) {
    const Value shifted = binary(graph, "sub", a, reduce(graph, "max", a, 1, DType::kF32), DType::kF32);
    const Value weights = unary(graph, "exp", shifted, DType::kF32);
    return binary(graph, "div", weights, reduce(graph, "sum", weights, 1, DType::kF32), result);
  }

  Op op{.name = "softmax",
        .reaches = {Reach::kPointwise},
        .grain = {.cols = round_up(shape.cols, 8U), .bytes = uint64_t{4} * shape.cols}};
  op.evaluate = [](Matrices in, const Matrix& out) {
    for (uint32_t row = 0; row < out.rows; ++row) {
      const std::span<const float> own(&in[0](row, 0), out.cols);
      const double largest = std::ranges::max(own);
      double total = 0;
      for (const float x : own) total += std::exp(x - largest);
      for (uint32_t col = 0; col < out.cols; ++col)
        out(row, col) = static_cast<float>(std::exp(own[col] - largest) / total);
    }
  };
  op.lower = [](Lowering& lowering, const Region& region) {
    Softmax uop{.rows = region.rows, .cols = region.cols};
    std::tie(uop.a, uop.out) = lowering.operand_and_result(0);
    uop.scratch = lowering.scratch(kSoftmaxScratchBytes);
    return lowering.compute(uop);
  };
  return graph.add(op, {a}, shape);
}

}  // namespace headrace::ops
