#include "ops/rope/op.h"

#include <cmath>

#include "graph/expect.h"
#include "graph/op.h"

namespace headrace::ops {
namespace {

class Rope final : public Op {
 public:
  explicit Rope(uint32_t head) : head_(head) {}

  std::string_view name() const override { return "rope"; }
  Reach reach(size_t /*input*/) const override { return Reach::kWindow; }
  Grain grain() const override { return {.cols = head_, .bytes = uint64_t{4} * head_}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const Matrix &x = inputs[0], &positions = inputs[1], &frequencies = inputs[2];
    const uint32_t half = head_ / 2;
    for (uint32_t row = 0; row < x.rows; ++row) {
      for (uint32_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(positions.integer(row)) * frequencies(0, i);
        const float cos = std::cos(angle), sin = std::sin(angle);
        for (uint32_t col = i; col < x.cols; col += head_) {
          result(row, col) = x(row, col) * cos - x(row, col + half) * sin;
          result(row, col + half) = x(row, col + half) * cos + x(row, col) * sin;
        }
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place positions = lowering.operand(1, {region.row, region.rows, 0, 1});
    const Place frequencies = lowering.operand(2, {0, 1, 0, head_ / 2});
    const Place x = lowering.operand(0, region);
    const Place out = lowering.result();
    lowering.compute(Opcode::kRope, {.out = out,
                                     .a = x,
                                     .b = positions,
                                     .c = frequencies,
                                     .rows = region.rows,
                                     .cols = region.cols,
                                     .depth = head_});
    return out;
  }

 private:
  uint32_t head_;
};

}  // namespace

Value rope(Graph& graph, Value x, Value positions, Value frequencies, DType result) {
  expect_floats("rope", graph[x], result);
  const Shape shape{result, graph[x].shape.rows, graph[x].shape.cols};
  const uint32_t head = 2 * graph[frequencies].shape.cols;
  expect_shape("rope", graph[positions], {DType::kI32, shape.rows, 1});
  expect_shape("rope", graph[frequencies], {DType::kF32, 1, head / 2});
  require(head % 16 == 0 && shape.cols % head == 0,
          "rope: the head size is {}; expected a multiple of 16 that divides the {} columns of `{}`", head,
          shape.cols, graph[x].name);
  return graph.add(std::make_shared<Rope>(head), {x, positions, frequencies}, shape);
}

}  // namespace headrace::ops
