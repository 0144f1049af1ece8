#include "ops/attention_rows/op.h"

#include <algorithm>
#include <array>

#include "graph/op.h"
#include "ops/attention/reference.h"
#include "ops/elementwise/op.h"

namespace headrace::ops {
namespace {

constexpr std::string_view kName = "attention_rows";
constexpr uint32_t kLengthCol = 0, kStartCol = 1;  // of Segments::spans

/// The node. Unless it is `ragged`, all tiles have one segment, which starts at row 0. Its length and its
/// pages are then in the first row of their tables.
struct RowsAttention {
  uint32_t head = 0, window = 0;
  uint32_t group = 1;    // query heads for each KV head
  uint32_t singles = 0;  // rows
  DType cache = DType::kBf16;
  bool ragged = false;

  size_t spans_input() const { return singles == 0 ? kSpans : kSingles + 1; }
  uint32_t table_row(uint32_t row) const { return ragged ? row / kPanelRows : 0; }

  Op op() const {
    // Neighbouring heads share their keys, so their tasks run together.
    Op op{.name = kName,
          .attributes = {{"head", head}, {"window", window}},
          .reaches = {Reach::kTiles, Reach::kTiles, Reach::kTiles, Reach::kTable},
          .grain = {.rows = kPanelRows,
                    .cols = head,
                    .bytes = uint64_t{8} * kTileBytes,
                    .heavy = true,
                    .column = 1,
                    .both_units = true},
          .evaluate = std::bind_front(&RowsAttention::evaluate, *this),
          .lower = std::bind_front(&RowsAttention::lower, *this)};
    if (ragged) op.attributes["ragged"] = 1;
    if (singles != 0) op.reaches.insert(op.reaches.end(), {Reach::kTable, Reach::kTiles, Reach::kTable});
    return op;
  }

  void evaluate(Matrices in, const Matrix& out) const {
    const Matrix& spans = in[spans_input()];
    for (uint32_t row = 0; row < out.rows; ++row) {
      const uint32_t sequence = table_row(row);
      const int32_t start = ragged ? spans.integer(sequence, kStartCol) : 0;
      require(start >= 0, "{}: there is no row {}", kName, start);
      if (std::cmp_less(row, start)) {
        if (row < singles) std::copy_n(&in[kSingles](row, 0), out.cols, &out(row, 0));
        continue;
      }
      const uint32_t earlier = row - start;
      const Query query{row, earlier, sequence, int64_t{spans.integer(sequence, kLengthCol)} + earlier};
      for (uint32_t col = 0; col < out.cols; col += head) {
        SeenKeys seen(head, col / head / group);
        seen.add_history(in, query, window);
        seen.attend(&in[kQ](row, col), &out(row, col));
      }
    }
  }

  void set_registers(Lowering& lowering, AttentionRows& uop) const {
    const auto set = [&](uint8_t dst, Opcode opcode, uint8_t src, int64_t immediate, uint8_t reg = 0) {
      lowering.control(
          opcode, {.immediate = static_cast<int32_t>(immediate), .dst = dst, .src = src, .reg = reg}, false);
    };
    uop.last = lowering.new_register();
    lowering.read(uop.last, spans_input(), table_row(uop.row), kLengthCol);
    if (ragged) {
      for (Register* own : {&uop.start, &uop.skip}) *own = lowering.new_register();
      lowering.read(uop.start, spans_input(), table_row(uop.row), kStartCol);
      set(uop.skip, Opcode::kIdiv, uop.start, kBlockKeys);
      if (const uint32_t from = first_fresh_key(uop.row, window); from != 0)
        set(uop.skip, Opcode::kIsub, uop.skip, from / kBlockKeys);
    }
    if (window == 0) return;

    // The tile's first query of the segment is at position last + row - min(start, row).
    uop.first = lowering.new_register();
    if (ragged) {
      set(uop.first, Opcode::kImin, uop.start, uop.row);
      set(uop.first, Opcode::kIsub, uop.last, 0, uop.first);
    }
    set(uop.first, Opcode::kIadd, ragged ? uop.first : uop.last, int64_t{uop.row} + 1 - window);
  }

  Place lower(Lowering& lowering, const Region& region) const {
    AttentionRows uop{.rows = region.rows,
                      .head = head,
                      .row = region.row,
                      .window = window,
                      .scale = attention_scale(head),
                      .singles = std::clamp(singles, region.row, region.row + region.rows) - region.row,
                      .fp8 = cache == DType::kFp8};
    set_registers(lowering, uop);
    const uint32_t kv_head = region.col / head / group, from = first_fresh_key(region.row, window);
    const Region fresh{from, region.row + region.rows - from, kv_head * head, head};
    lowering.load_tiles(kQ, region, panel(DType::kBf16), kPanelRows);
    lowering.load_pages(Lowering::Pages::of_head(kCache, kv_head, attention_tile(head), table_row(region.row),
                                                 uop.first, uop.last));
    const auto blocks_of = [&](size_t input) {
      return Lowering::Run{.input = input, .region = fresh, .tile = key_block(head), .first = uop.skip};
    };
    lowering.load_woven(std::array{blocks_of(kK), blocks_of(kV)});
    if (uop.singles != 0)
      lowering.load_tiles(kSingles, {region.row, uop.singles, region.col, head}, panel(DType::kBf16),
                          kPanelRows);
    lowering.compute(uop);
    return Place{};
  }
};

/// The tensor cores take the step's keys and values as bf16, which must hold what the cache will.
Value rounded(Graph& graph, Value fresh, const KvCache& cache) {
  const Value cached = as_cached(graph, fresh, cache, "narrowed");
  if (cached == fresh) return fresh;
  const std::string name = graph[fresh].name + ".rounded";
  return graph.named(name, cast(graph, cached, DType::kBf16));
}

/// The cached positions of each tile's sequence have pages, and none of them is written in this step.
void assume_segments(Graph& graph, const KvCache& cache, const Segments& segments, uint32_t head) {
  const uint32_t tiles = graph[segments.spans].shape.rows;
  const uint16_t spans = graph.table(segments.spans);
  const auto longest = static_cast<int32_t>(assume_pages(graph, cache.data, segments.pages, head));
  graph.assume(InRange{.table = spans, .rows = tiles, .col = kLengthCol, .cols = 1, .most = longest});
  graph.assume(InRange{.table = spans, .rows = tiles, .col = kStartCol, .cols = 1, .most = INT32_MAX});
  assume_unread(graph, cache.slots, segments.pages, segments.spans, head);
}

}  // namespace

Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, uint32_t head,
                     uint32_t window) {
  const AttentionOptions options{.head = head, .window = window, .span = graph[k].shape.rows};
  const Shape shape = attention_shape(kName, graph, q, k, v, cache, options);
  expect_shape(kName, graph[cache.pages], {DType::kI32, 1, graph[cache.pages].shape.cols});
  expect_shape(kName, graph[cache.positions], {DType::kI32, shape.rows, 1});
  assume_history(graph, cache, options, 1);
  const RowsAttention node{.head = head,
                           .window = window,
                           .group = shape.cols / graph[k].shape.cols,
                           .cache = graph[cache.data].shape.dtype};
  return graph.add(
      node.op(),
      {q, rounded(graph, k, cache), rounded(graph, v, cache), cache.data, cache.pages, cache.positions},
      shape);
}

Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, const Segments& segments,
                     std::optional<Value> singles, uint32_t head, uint32_t window) {
  const Shape shape = attention_shape(kName, graph, q, k, v, cache, {.head = head, .window = window});
  const uint32_t tiles = ceil_div(shape.rows, kPanelRows);
  expect_shape(kName, graph[segments.pages], {DType::kI32, tiles, graph[segments.pages].shape.cols});
  expect_shape(kName, graph[segments.spans], {DType::kI32, tiles, 2});
  RowsAttention node{.head = head,
                     .window = window,
                     .group = shape.cols / graph[k].shape.cols,
                     .cache = graph[cache.data].shape.dtype,
                     .ragged = true};
  std::vector<Value> inputs{q, rounded(graph, k, cache), rounded(graph, v, cache), cache.data,
                            segments.pages};
  if (singles) {
    node.singles = std::min(graph[*singles].shape.rows, shape.rows);
    expect_shape(kName, graph[*singles], {DType::kBf16, node.singles, shape.cols});
    inputs.push_back(*singles);
  }
  inputs.push_back(segments.spans);
  assume_segments(graph, cache, segments, head);
  return graph.add(node.op(), std::move(inputs), shape);
}

}  // namespace headrace::ops
