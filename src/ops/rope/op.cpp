#include "ops/rope/op.h"

#include <cmath>

#include "graph/expect.h"
#include "graph/op.h"

namespace headrace::ops {
namespace {

class Rope final : public Op {
 public:
  Rope(uint32_t head, Pairs pairs) : head_(head), adjacent_(pairs == Pairs::kAdjacent) {}

  std::string_view name() const override { return "rope"; }
  Attributes attributes() const override { return adjacent_ ? Attributes{{"adjacent", 1}} : Attributes{}; }
  Reach reach(size_t input) const override { return input == 0 ? Reach::kPointwise : Reach::kWindow; }
  Grain grain() const override {
    const uint32_t cols = adjacent_ ? 8 : head_;
    return {.cols = cols, .bytes = uint64_t{4} * cols};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const Matrix &x = inputs[0], &positions = inputs[1], &frequencies = inputs[2];
    const uint32_t half = head_ / 2, partner = adjacent_ ? 1 : half;
    for (uint32_t row = 0; row < x.rows; ++row) {
      for (uint32_t i = 0; i < half; ++i) {
        const float angle = static_cast<float>(positions.integer(row)) * frequencies(0, i);
        const float cos = std::cos(angle), sin = std::sin(angle);
        for (uint32_t col = adjacent_ ? 2 * i : i; col < x.cols; col += head_) {
          result(row, col) = x(row, col) * cos - x(row, col + partner) * sin;
          result(row, col + partner) = x(row, col + partner) * cos + x(row, col) * sin;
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
                                     .depth = head_,
                                     .block = region.col % head_,
                                     .streamed = static_cast<uint8_t>(adjacent_)});
    return out;
  }

 private:
  uint32_t head_;
  bool adjacent_;
};

}  // namespace

Value rope(Graph& graph, Value x, Value positions, Value frequencies, DType result, Pairs pairs) {
  expect_floats("rope", graph[x], result);
  const Shape shape{result, graph[x].shape.rows, graph[x].shape.cols};
  const uint32_t head = 2 * graph[frequencies].shape.cols;
  expect_shape("rope", graph[positions], {DType::kI32, shape.rows, 1});
  expect_shape("rope", graph[frequencies], {DType::kF32, 1, head / 2});
  require(head % 16 == 0 && shape.cols % head == 0,
          "rope: the head size is {}; expected a multiple of 16 that divides the {} columns of `{}`", head,
          shape.cols, graph[x].name);
  return graph.add(std::make_shared<Rope>(head, pairs), {x, positions, frequencies}, shape);
}

}  // namespace headrace::ops
