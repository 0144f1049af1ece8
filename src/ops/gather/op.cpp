#include "ops/gather/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"

namespace headrace::ops {
namespace {

class Gather final : public Op {
 public:
  std::string_view name() const override { return "gather"; }
  Reach reach(size_t /*input*/) const override { return Reach::kTiles; }
  Grain grain() const override { return {.bytes = kGranuleBytes}; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const Matrix& table = inputs[0];
    for (uint32_t row = 0; row < result.rows; ++row) {
      const int32_t index = inputs[1].integer(row);
      require(static_cast<uint32_t>(index) < table.rows, "gather: no row {} among {}", index, table.rows);
      std::copy_n(&table(index, 0), result.cols, &result(row, 0));
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    return lowering.load_indexed(0, 1, region);
  }
};

}  // namespace

Value gather(Graph& graph, Value table, Value indices) {
  const Shape shape{graph[table].shape.dtype, graph[indices].shape.rows, graph[table].shape.cols};
  expect_shape("gather", graph[indices], {DType::kI32, shape.rows, 1});
  const Value result = graph.add(std::make_shared<Gather>(), {table, indices}, shape);
  if (!graph[indices].op) graph.assume(all_below(graph, indices, graph[table].shape.rows));
  return result;
}

}  // namespace headrace::ops
