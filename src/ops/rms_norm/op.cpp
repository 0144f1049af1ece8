#include "ops/rms_norm/op.h"

#include <cmath>

#include "graph/expect.h"
#include "graph/op.h"
#include "isa/footprint.h"

namespace headrace::ops {
namespace {

class RmsNorm final : public Op {
 public:
  RmsNorm(uint32_t group, float eps) : group_(group), eps_(eps) {}

  std::string_view name() const override { return "rms_norm"; }
  Attributes attributes() const override { return {{"eps", eps_}}; }
  Reach reach(size_t input) const override { return input == 0 ? Reach::kPointwise : Reach::kWindow; }
  Grain grain() const override { return {.cols = round_up(group_, 8U), .bytes = uint64_t{4} * group_}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const Matrix &x = inputs[0], &weight = inputs[1];
    for (uint32_t row = 0; row < x.rows; ++row) {
      for (uint32_t start = 0; start < x.cols; start += group_) {
        float squares = 0;
        for (uint32_t i = 0; i < group_; ++i) squares += x(row, start + i) * x(row, start + i);
        const float scale = 1 / std::sqrt(squares / static_cast<float>(group_) + eps_);
        for (uint32_t i = 0; i < group_; ++i)
          result(row, start + i) = x(row, start + i) * scale * weight(0, i);
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place weight = lowering.operand(1, {0, 1, 0, group_});
    const auto [x, out] = lowering.operand_and_result(0);
    lowering.compute(Opcode::kRmsNorm, {.out = out,
                                        .a = x,
                                        .b = weight,
                                        .scratch = lowering.scratch(kRmsNormScratchBytes),
                                        .rows = region.rows,
                                        .cols = region.cols,
                                        .depth = group_,
                                        .scalar = eps_});
    return out;
  }

 private:
  uint32_t group_;
  float eps_;
};

}  // namespace

Value rms_norm(Graph& graph, Value x, Value weight, float eps, DType result) {
  expect_floats("rms_norm", graph[x], result);
  expect_floats("rms_norm", graph[weight], result);
  const Shape shape{result, graph[x].shape.rows, graph[x].shape.cols};
  const uint32_t group = graph[weight].shape.cols;
  expect_shape("rms_norm", graph[weight], {graph[weight].shape.dtype, 1, group});
  require(group == shape.cols || (shape.cols % group == 0 && group % 8 == 0),
          "rms_norm: `{}` has {} columns; expected {}, or a multiple of 8 that divides it",
          graph[weight].name, group, shape.cols);
  return graph.add(std::make_shared<RmsNorm>(group, eps), {x, weight}, shape);
}

}  // namespace headrace::ops
