// The stores of new rows to a paged cache.
#include <algorithm>

#include "ops/apply/op.h"
#include "ops/attention/shared.h"

namespace headrace::ops {
namespace {

Value add_append(Graph& graph, const std::vector<Value>& inputs, const Shape& shape, uint32_t head,
                 const Sharding& sharding = {}) {
  graph.assume(all_below(graph, inputs[kAppendSlots], graph[inputs[kAppendCache]].shape.rows));
  graph.assume(Distinct{graph.table(inputs[kAppendSlots])});

  // Each of a head's two stores takes about as long as reading a tile. So a prompt's tasks have more rows,
  // and thereby fewer heads.
  const uint32_t rows = kAttentionMaxFresh * std::clamp(shape.rows / 512, 1U, 4U);
  Op op{.name = "append",
        .attributes = {{"head", head}},
        .reaches = {Reach::kWindow, Reach::kWindow, Reach::kTable},
        .grain = {.rows = std::max(rows * slice_cols(head) / head, 1U),
                  .cols = head,
                  .bytes = uint64_t{2} * kTileBytes},
        .updates = kAppendCache,
        .has_result = false,
        .sharding = sharding};
  op.evaluate = [=](Matrices in, const Matrix& out) {
    for (uint32_t row = 0; row < out.rows; ++row) {
      const int32_t slot = in[kAppendSlots].integer(row);
      require(static_cast<uint32_t>(slot) < in[kAppendCache].rows, "append: there is no slot {}", slot);
      for (uint32_t col = 0; col < out.cols; col += head) {
        std::copy_n(&in[kAppendKeys](row, col), head, &in[kAppendCache](slot, 2 * col));
        std::copy_n(&in[kAppendValues](row, col), head, &in[kAppendCache](slot, 2 * col + head));
      }
    }
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    const Place keys = lowering.operand(kAppendKeys, region),
                values = lowering.operand(kAppendValues, region);
    for (uint32_t done = 0; done < region.cols; done += head) {
      const uint32_t col = 2 * (region.col + done);
      lowering.store_indexed(kAppendCache, kAppendSlots, {region.row, region.rows, col, head},
                             keys.from(0, done));
      lowering.store_indexed(kAppendCache, kAppendSlots, {region.row, region.rows, col + head, head},
                             values.from(0, done));
    }
    return Place{};
  };
  return graph.add(op, inputs, shape);
}

}  // namespace

void append(Graph& graph, Value k, Value v, const KvCache& cache, uint32_t head) {
  const Shape shape = kv_shape("append", graph, k, v, cache.data, head);
  expect_shape("append", graph[cache.slots], {DType::kI32, shape.rows, 1});
  const auto needs = [=](const ShareRequest& request) {
    return std::vector{request.wanted, request.wanted, request.wanted.resized(head, 2 * head)};
  };
  const auto own = [=](const Graph& /*graph*/, const Node& node, uint32_t ranks) {
    return std::optional(kv_share(node, head, ranks));
  };
  add_append(graph,
             {as_cached(graph, k, cache, "appended"), as_cached(graph, v, cache, "appended"), cache.data,
              cache.slots},
             shape, head, {.needs = needs, .own = own});
}

void scatter(Graph& graph, Value x, Value table, Value slots) {
  const uint32_t rows = graph[x].shape.rows, cols = round_up(graph[x].shape.cols, 16U), half = cols / 2;
  expect_shape("scatter", graph[x], {DType::kBf16, rows, cols});
  expect_shape("scatter", graph[table], {DType::kBf16, graph[table].shape.rows, cols});
  expect_shape("scatter", graph[slots], {DType::kI32, rows, 1});
  const std::string name = graph[x].name;
  const Value left = graph.named(name + ".left", columns(graph, x, 0, half));
  const Value right = graph.named(name + ".right", columns(graph, x, half, half));
  graph.named(name + ".scattered",
              add_append(graph, {left, right, table, slots}, {DType::kBf16, rows, half}, half));
}

}  // namespace headrace::ops
