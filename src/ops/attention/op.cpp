#include "ops/attention/op.h"

#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"
#include "ops/attention/reference.h"

namespace headrace::ops {
namespace {

class Attention final : public Op {
 public:
  /// `together` divides `group`.
  Attention(const AttentionOptions& options, uint32_t group, uint32_t together)
      : head_(options.head),
        span_(options.span),
        window_(options.window),
        group_(group),
        together_(together) {}

  std::string_view name() const override { return "attention"; }
  Attributes attributes() const override { return {{"head", head_}, {"span", span_}, {"window", window_}}; }
  Reach reach(size_t input) const override { return input <= kV ? Reach::kWindow : Reach::kTable; }
  Grain grain() const override {
    return {.cols = together_ * head_, .bytes = uint64_t{4} * kTileBytes, .heavy = true};
  }

  /// Across the heads of a group, each piece of which reads the group's pages. For a cut across the context,
  /// which depends on lengths that only tables know, there is attention_part.
  std::vector<Decomposition> decompositions(const Shape& /*shape*/) const override {
    std::vector<Decomposition> offers;
    for (uint32_t heads = 1; heads < group_ && heads <= kAttentionMaxHeads; ++heads) {
      if (group_ % heads != 0) continue;
      offers.push_back(
          replaced_by(fmt::format("by heads, {} at a time", heads),
                      std::make_shared<Attention>(AttentionOptions{head_, window_, span_}, group_, heads)));
    }
    return offers;
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; col += head_) {
        SeenKeys seen(head_, col / head_ / group_);
        seen.add_history(inputs, {row, row % span_, row / span_, inputs[kPositions].integer(row)}, window_);
        seen.attend(&inputs[kQ](row, col), &result(row, col));
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place out = lowering.result();
    const uint8_t last = lowering.new_register(), first = window_ == 0 ? 0 : lowering.new_register();
    const uint32_t group_cols = group_ * head_, end = region.col + region.cols;
    for (uint32_t row = 0; row < region.rows; ++row) {
      for (uint32_t col = region.col; col < end; col = round_up(col + 1, group_cols)) {
        const Region heads{region.row + row, 1, col, std::min(round_up(col + 1, group_cols), end) - col};
        lower_heads(lowering, heads, first, last, out.from(row, col - region.col));
      }
    }
    return out;
  }

 private:
  /// The region is one row of heads of one group.
  void lower_heads(Lowering& lowering, const Region& region, uint8_t first, uint8_t last, Place out) const {
    // The cached range is worked out first, while the operands are still on their way.
    const uint32_t row = region.row, kv_head = region.col / head_ / group_;
    const auto offset = [&](uint8_t dst, int64_t by) {
      lowering.control(Opcode::kIadd, {.immediate = static_cast<int32_t>(by), .dst = dst, .src = last},
                       false);
    };
    const uint32_t earlier = row % span_;
    lowering.read(last, kPositions, row, 0);
    if (window_ != 0) offset(first, 1 - int64_t{window_});
    if (earlier != 0) offset(last, -int64_t{earlier});

    const uint32_t fresh = window_ == 0 ? earlier + 1 : std::min(earlier + 1, window_);
    const Region fresh_rows{row + 1 - fresh, fresh, kv_head * head_, head_};
    const Place q = lowering.operand(kQ, region);
    const Place k = lowering.operand(kK, fresh_rows);
    const Place v = lowering.operand(kV, fresh_rows);
    for (uint32_t done = 0; done < region.cols / head_; done += kAttentionMaxHeads) {
      const uint32_t heads = std::min(region.cols / head_ - done, kAttentionMaxHeads);
      lowering.load_pages(
          Lowering::Pages::of_head(kCache, kv_head, attention_tile(head_), row / span_, first, last));
      lowering.compute(Opcode::kAttention,
                       {.out = out.from(0, done * head_),
                        .a = q.from(0, done * head_),
                        .b = k,
                        .c = v,
                        .scratch = lowering.scratch(attention_scratch_bytes(heads, head_)),
                        .rows = fresh,
                        .cols = heads * head_,
                        .depth = head_,
                        .scalar = attention_scale(head_),
                        .first = first,
                        .last = last});
    }
  }

  uint32_t head_, span_, window_;
  uint32_t group_;     // query heads for each KV head
  uint32_t together_;  // of those, in a grain
};

class Append final : public Op {
 public:
  explicit Append(uint32_t head) : head_(head) {}

  std::string_view name() const override { return "append"; }
  Attributes attributes() const override { return {{"head", head_}}; }
  Reach reach(size_t input) const override { return input <= kV ? Reach::kWindow : Reach::kTable; }
  Grain grain() const override {
    // Each of a head's two stores takes about as long as reading a tile.
    return {.rows = kAttentionMaxFresh, .cols = head_, .bytes = uint64_t{2} * kTileBytes};
  }
  std::optional<size_t> updates() const override { return kCache; }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t row = 0; row < result.rows; ++row) {
      const int32_t slot = inputs[kSlots].integer(row);
      require(static_cast<uint32_t>(slot) < inputs[kCache].rows, "append: there is no slot {}", slot);
      for (uint32_t col = 0; col < result.cols; col += head_) {
        std::copy_n(&inputs[kK](row, col), head_, &inputs[kCache](slot, 2 * col));
        std::copy_n(&inputs[kV](row, col), head_, &inputs[kCache](slot, 2 * col + head_));
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place k = lowering.operand(kK, region);
    const Place v = lowering.operand(kV, region);
    for (uint32_t done = 0; done < region.cols; done += head_) {
      const uint32_t col = 2 * (region.col + done);
      lowering.store_indexed(kCache, kSlots, {region.row, region.rows, col, head_}, k.from(0, done));
      lowering.store_indexed(kCache, kSlots, {region.row, region.rows, col + head_, head_}, v.from(0, done));
    }
    return {};
  }

 private:
  static constexpr size_t kK = 0, kV = 1, kCache = 2, kSlots = 3;
  uint32_t head_;
};

}  // namespace

void assume_history(Graph& graph, const KvCache& cache, const AttentionOptions& options, uint32_t rows) {
  const uint32_t page_rows = attention_tile(options.head).rows;
  const uint64_t longest = uint64_t{graph[cache.pages].shape.cols} * page_rows;
  const uint16_t positions = graph.table(cache.positions);
  graph.assume(all_below(graph, cache.pages, graph[cache.data].shape.rows / page_rows));
  for (uint32_t row = 0; row < rows; ++row) {
    const uint32_t earlier = row % options.span;
    graph.assume(InRange{.table = positions,
                         .row = row,
                         .rows = 1,
                         .cols = 1,
                         .least = static_cast<int32_t>(earlier),
                         .most = static_cast<int32_t>(std::min<uint64_t>(longest + earlier, INT32_MAX))});
    graph.assume(Unread{.table = graph.table(cache.slots),
                        .pages = graph.table(cache.pages),
                        .lengths = positions,
                        .pages_row = row / options.span,
                        .page_rows = page_rows,
                        .length_row = row,
                        .less = earlier});
  }
}

Shape kv_shape(std::string_view op, const Graph& graph, Value k, Value v, Value cache, uint32_t head) {
  require(head == 64 || head == 128, "{}: the head size is {}; expected 64 or 128", op, head);
  const Shape shape{DType::kBf16, graph[k].shape.rows, round_up(graph[k].shape.cols, head)};
  expect_shape(op, graph[k], shape);
  expect_shape(op, graph[v], shape);
  expect_shape(op, graph[cache],
               {DType::kBf16, round_up(graph[cache].shape.rows, attention_tile(head).rows), 2 * shape.cols});
  return shape;
}

Shape attention_shape(std::string_view op, const Graph& graph, Value q, Value k, Value v,
                      const KvCache& cache, const AttentionOptions& options) {
  const Shape kv = kv_shape(op, graph, k, v, cache.data, options.head);
  require(options.window <= INT32_MAX, "{}: a window of {} is too long", op, options.window);
  const Shape shape{DType::kBf16, kv.rows, round_up(graph[q].shape.cols, kv.cols)};
  expect_shape(op, graph[q], shape);
  expect_shape(op, graph[cache.pages], {DType::kI32, kv.rows / options.span, graph[cache.pages].shape.cols});
  expect_shape(op, graph[cache.positions], {DType::kI32, kv.rows, 1});
  expect_shape(op, graph[cache.slots], {DType::kI32, kv.rows, 1});
  return shape;
}

Value attention(Graph& graph, Value q, Value k, Value v, const KvCache& cache,
                const AttentionOptions& options) {
  const uint32_t rows = graph[k].shape.rows;
  require(options.span >= 1 && options.span <= kAttentionMaxFresh && rows % options.span == 0,
          "attention: the span is {}; expected at most {} and a divisor of the {} rows", options.span,
          kAttentionMaxFresh, rows);
  const Shape shape = attention_shape("attention", graph, q, k, v, cache, options);
  assume_history(graph, cache, options, rows);
  const uint32_t group = shape.cols / graph[k].shape.cols;
  return graph.add(std::make_shared<Attention>(options, group, group),
                   {q, k, v, cache.data, cache.pages, cache.positions}, shape);
}

void append(Graph& graph, Value k, Value v, const KvCache& cache, uint32_t head) {
  const Shape shape = kv_shape("append", graph, k, v, cache.data, head);
  expect_shape("append", graph[cache.slots], {DType::kI32, shape.rows, 1});
  graph.assume(all_below(graph, cache.slots, graph[cache.data].shape.rows));
  graph.assume(Distinct{graph.table(cache.slots)});
  graph.add(std::make_shared<Append>(head), {k, v, cache.data, cache.slots}, shape);
}

}  // namespace headrace::ops
