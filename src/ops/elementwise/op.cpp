#include "ops/elementwise/op.h"

#include <cmath>

#include "graph/expect.h"
#include "graph/op.h"

namespace headrace::ops {
namespace {

class Elementwise final : public Op {
 public:
  Elementwise(Opcode opcode, bool repeats_b, const Shape& shape)
      : opcode_(opcode), repeats_b_(repeats_b), in_place_(shape.is_tall()) {}

  std::string_view name() const override { return info_of(opcode_).mnemonic; }
  Reach reach(size_t input) const override {
    return input == 1 && repeats_b_ ? Reach::kWindow : Reach::kPointwise;
  }
  Grain grain() const override { return {.bytes = uint64_t{2} * kGranuleBytes}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; ++col) {
        result(row, col) = apply(inputs.front()(row, col), inputs.back()(repeats_b_ ? 0 : row, col));
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    // Working in place lets a piece of many rows be larger.
    const auto [a, out] =
        in_place_ ? lowering.operand_and_result(0) : std::pair{lowering.operand(0, region), Place{}};
    ComputeFields fields{.a = a, .rows = region.rows, .cols = region.cols};
    if (opcode_ != Opcode::kCopy) {
      fields.b = lowering.operand(1, repeats_b_ ? Region{0, 1, region.col, region.cols} : region);
    }
    fields.out = in_place_ ? out : lowering.result();
    lowering.compute(opcode_, fields);
    return fields.out;
  }

 private:
  float apply(float a, float b) const {
    switch (opcode_) {
      case Opcode::kAdd: return a + b;
      case Opcode::kMul: return a * b;
      case Opcode::kSwiglu: return a / (1 + std::exp(-a)) * b;
      default: return a;
    }
  }

  Opcode opcode_;
  bool repeats_b_, in_place_;
};

Value binary(Graph& graph, Opcode opcode, Value a, Value b, DType result) {
  const std::string_view name = info_of(opcode).mnemonic;
  expect_floats(name, graph[a], result);
  expect_floats(name, graph[b], result);
  const Shape shape{result, graph[a].shape.rows, graph[a].shape.cols};
  const bool repeats_b = graph[b].shape.rows == 1 && shape.rows > 1;
  expect_shape(name, graph[b], {graph[b].shape.dtype, repeats_b ? 1 : shape.rows, shape.cols});
  return graph.add(std::make_shared<Elementwise>(opcode, repeats_b, shape), {a, b}, shape);
}

}  // namespace

Value cast(Graph& graph, Value a, DType result) {
  expect_floats("cast", graph[a], result);
  return graph.add(std::make_shared<Elementwise>(Opcode::kCopy, false, graph[a].shape), {a},
                   {result, graph[a].shape.rows, graph[a].shape.cols});
}

Value add(Graph& graph, Value a, Value b, DType result) { return binary(graph, Opcode::kAdd, a, b, result); }
Value mul(Graph& graph, Value a, Value b, DType result) { return binary(graph, Opcode::kMul, a, b, result); }
Value swiglu(Graph& graph, Value gate, Value up, DType result) {
  return binary(graph, Opcode::kSwiglu, gate, up, result);
}

}  // namespace headrace::ops
