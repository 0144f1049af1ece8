#include "ops/softmax/op.h"

#include <algorithm>
#include <cmath>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"

namespace headrace::ops {
namespace {

class Softmax final : public Op {
 public:
  explicit Softmax(uint32_t cols) : cols_(cols) {}

  std::string_view name() const override { return "softmax"; }
  Reach reach(size_t /*input*/) const override { return Reach::kPointwise; }
  Grain grain() const override { return {.cols = round_up(cols_, 8U), .bytes = uint64_t{4} * cols_}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      const std::span<const float> a(&inputs[0](row, 0), cols_);
      const double largest = std::ranges::max(a);
      double total = 0;
      for (const float x : a) total += std::exp(x - largest);
      for (uint32_t col = 0; col < cols_; ++col)
        result(row, col) = static_cast<float>(std::exp(a[col] - largest) / total);
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const auto [a, out] = lowering.operand_and_result(0);
    lowering.compute(Opcode::kSoftmax, {.out = out,
                                        .a = a,
                                        .scratch = lowering.scratch(kSoftmaxScratchBytes),
                                        .rows = region.rows,
                                        .cols = cols_});
    return out;
  }

 private:
  uint32_t cols_;
};

}  // namespace

Value softmax(Graph& graph, Value a, DType result) {
  expect_floats("softmax", graph[a], result);
  const Shape shape{result, graph[a].shape.rows, graph[a].shape.cols};
  return graph.add(std::make_shared<Softmax>(shape.cols), {a}, shape);
}

}  // namespace headrace::ops
