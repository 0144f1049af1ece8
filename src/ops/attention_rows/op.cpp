#include "ops/attention_rows/op.h"

#include <array>

#include "graph/op.h"
#include "ops/attention/reference.h"

namespace headrace::ops {

Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, uint32_t head,
                     uint32_t window) {
  const uint32_t rows = graph[k].shape.rows;
  const AttentionOptions options{.head = head, .window = window, .span = rows};
  const Shape shape = attention_shape("attention_rows", graph, q, k, v, cache, options);
  assume_history(graph, cache, options, 1);
  const uint32_t group = shape.cols / graph[k].shape.cols;  // query heads for each KV head

  // Neighbouring heads share their keys, so their tasks run together.
  Op op{.name = "attention_rows",
        .attributes = {{"head", head}, {"window", window}},
        .reaches = {Reach::kTiles, Reach::kTiles, Reach::kTiles, Reach::kTable},
        .grain = {.rows = kPanelRows,
                  .cols = head,
                  .bytes = uint64_t{8} * kTileBytes,
                  .heavy = true,
                  .column = 1,
                  .both_units = true}};
  op.evaluate = [=](Matrices in, const Matrix& out) {
    const int64_t start = in[kPositions].integer(0);
    for (uint32_t row = 0; row < out.rows; ++row) {
      for (uint32_t col = 0; col < out.cols; col += head) {
        SeenKeys seen(head, col / head / group);
        seen.add_history(in, {.row = row, .earlier = row, .position = start + row}, window);
        seen.attend(&in[kQ](row, col), &out(row, col));
      }
    }
  };
  op.lower = [=](Lowering& lowering, const Region& region) {
    AttentionRows uop{.rows = region.rows,
                      .head = head,
                      .row = region.row,
                      .window = window,
                      .scale = attention_scale(head)};
    uop.last = lowering.new_register();
    lowering.read(uop.last, kPositions, 0, 0);
    if (window != 0) {
      uop.first = lowering.new_register();
      const auto offset = static_cast<int32_t>(int64_t{region.row} + 1 - window);
      lowering.control(Opcode::kIadd, {.immediate = offset, .dst = uop.first, .src = uop.last}, false);
    }
    const uint32_t kv_head = region.col / head / group, from = first_fresh_key(region.row, window);
    const Region fresh{from, region.row + region.rows - from, kv_head * head, head};
    lowering.load_tiles(kQ, region, panel(DType::kBf16), kPanelRows);
    lowering.load_pages(
        Lowering::Pages::of_head(kCache, kv_head, attention_tile(head), 0, uop.first, uop.last));
    lowering.load_woven(
        std::array<Lowering::Run, 2>{{{kK, fresh, key_block(head)}, {kV, fresh, key_block(head)}}});
    lowering.compute(uop);
    return Place{};
  };
  return graph.add(op, {q, k, v, cache.data, cache.pages, cache.positions}, shape);
}

}  // namespace headrace::ops
