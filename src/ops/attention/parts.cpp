// Attention over KV splits, whose results `merge` joins.
#include <algorithm>

#include "ops/attention/reference.h"
#include "ops/attention/shared.h"
#include "ops/gather/op.h"

namespace headrace::ops {
namespace {

/// The node `attention_part`.
struct PartAttention : AttentionOptions {
  static constexpr uint32_t kLastCol = 0, kFirstCol = 1;  // of KvSplits::spans

  uint32_t group = 1, queries = 0;
  bool is_gathered = false;  // q, k and v have a row for each part, and the node has no owners
  /// If `keys` is not zero, it is a block_attention_part(), and `queries` and `each` are its Turns. It reads
  /// no owners.
  uint32_t keys = 0, least = 0, repeats = 1, each = 1;

  size_t spans_input() const { return past_sinks(kSpans, sinks.has_value()); }
  size_t owners_input() const { return past_sinks(kOwners, sinks.has_value()); }

  bool is_first(uint32_t part) const { return part % each == 0 && part / each < queries; }
  bool has_own_row(uint32_t part) const { return is_gathered || keys != 0 || (span > 1 && part < queries); }
  uint32_t own_row(uint32_t part) const { return keys != 0 ? part / each % queries / repeats : part; }
  /// The last row of k and v that a query sees.
  uint32_t last_key(uint32_t row) const { return keys != 0 ? (row / span + 1) * keys - 1 : row; }
  uint32_t fresh_keys(uint32_t part) const {
    if (!is_first(part)) return 0;
    return keys != 0 ? keys : std::min(part % span + 1, window != 0 ? window : span);
  }

  Op op() const {
    Attributes all = attributes();
    if (span > 1) all.insert({{"span", span}, {"window", window}});
    if (keys != 0)
      all.insert(
          {{"queries", queries}, {"keys", keys}, {"least", least}, {"repeats", repeats}, {"each", each}});
    return {.name = "attention_part",
            .attributes = all,
            .reaches = reaches_of(*this),
            .grain = {.cols = group * part_cols(head), .bytes = uint64_t{4} * kTileBytes, .heavy = true},
            .evaluate = std::bind_front(&PartAttention::evaluate, *this),
            .lower = std::bind_front(&PartAttention::lower, *this)};
  }

  void evaluate(Matrices in, const Matrix& out) const {
    const Matrix& spans = in[spans_input()];
    for (uint32_t part = 0; part < out.rows; ++part) {
      const uint32_t row = has_own_row(part) ? own_row(part) : in[owners_input()].integer(part);
      require(row < in[kQ].rows && (is_gathered || row < queries), "attention_part: there is no query {}",
              row);
      for (uint32_t number = 0; number < out.cols / part_cols(head); ++number) {
        SeenKeys seen(*this, number / group);
        const int32_t first = std::max(spans.integer(part, kFirstCol), static_cast<int32_t>(least));
        for (int32_t position = first; position < spans.integer(part, kLastCol); ++position)
          seen.add_cached(in[kCache], in[kPages], part, position);
        for (uint32_t back = 0; back < fresh_keys(part); ++back)
          seen.add_fresh(in[kK], in[kV], last_key(row) - back);
        if (is_first(part) && sinks) seen.add_sink(in[kSinks](0, number));
        std::vector<float> output(head);
        const float log_sum = seen.attend(&in[kQ](row, number * head), output.data());
        const uint32_t slice = slice_cols(head);
        for (uint32_t col = 0; col < head; col += slice)
          *std::copy_n(&output[col], slice, &out(part, (number * head + col) / slice * part_cols(slice))) =
              log_sum;
      }
    }
  }

  /// The owner is known only at run time, so unless they are gathered, a part has every query and picks one.
  Place lower(Lowering& lowering, const Region& region) const {
    const uint32_t group_cols = group * part_cols(head);
    const Place out = lowering.result();
    Attention uop = uop_of(*this, Attention::kPart);
    uop.cols = group * head;
    for (Register* own : {&uop.last, &uop.first}) *own = lowering.new_register();
    const uint8_t owner = is_gathered || keys != 0 ? 0 : lowering.new_register();
    for (uint32_t part = region.row; part < region.row + region.rows; ++part) {
      uop.rows = static_cast<uint16_t>(has_own_row(part) ? 1 : queries);
      uop.row = has_own_row(part) ? uint8_t{0} : owner;
      uop.fresh = static_cast<uint8_t>(fresh_keys(part));
      const uint32_t top = has_own_row(part) ? own_row(part) : 0,
                     earlier = std::max<uint32_t>(uop.fresh, 1) - 1;
      for (uint32_t col = 0; col < region.cols; col += group_cols) {
        const uint32_t kv_head = (region.col + col) / group_cols;
        lowering.read(uop.last, spans_input(), part, kLastCol);
        lowering.read(uop.first, spans_input(), part, kFirstCol);
        if (least != 0) raise_to(lowering, uop.first, uop.first, least);
        if (uop.row != 0) lowering.read(uop.row, owners_input(), part, 0);
        uop.out = out.from(part - region.row, col);
        uop.q = lowering.operand(kQ, {top, uop.rows, kv_head * uop.cols, uop.cols});
        uop.k = lowering.operand(kK, {last_key(top) - earlier, uop.rows + earlier, kv_head * head, head});
        uop.v = lowering.operand(kV, {last_key(top) - earlier, uop.rows + earlier, kv_head * head, head});
        uop.sinks = static_cast<uint16_t>(sinks && is_first(part) ? (kv_head + 1) * group : 0);
        emit_heads(lowering, uop, kv_head, part);
      }
    }
    return out;
  }
};

/// `queries` bounds the owners, if the node reads those.
void assume_parts(std::string_view op, Graph& graph, const KvCache& cache, const KvSplits& parts,
                  uint32_t head, std::optional<uint32_t> queries) {
  const uint32_t count = graph[parts.owners].shape.rows;
  expect_shape(op, graph[parts.pages], {DType::kI32, count, graph[parts.pages].shape.cols});
  expect_shape(op, graph[parts.spans], {DType::kI32, count, 2});
  expect_shape(op, graph[parts.owners], {DType::kI32, count, 1});
  graph.assume(all_below(graph, parts.spans, assume_pages(graph, cache.data, parts.pages, head) + 1));
  if (queries) graph.assume(all_below(graph, parts.owners, *queries));
  assume_unread(graph, cache.slots, parts.pages, parts.spans, head);
}

}  // namespace

Value attention_part(Graph& graph, Value q, Value k, Value v, const KvCache& cache, const KvSplits& parts,
                     const AttentionOptions& options, uint32_t queries) {
  constexpr std::string_view kName = "attention_part";
  require_span(kName, options.span);
  const Shape shape = attention_shape(kName, graph, q, k, v, cache, options);
  const uint32_t head = options.head, count = graph[parts.owners].shape.rows;
  if (queries == 0) queries = shape.rows;
  require(queries <= shape.rows, "{}: {} queries need as many rows, not {}", kName, queries, shape.rows);
  require(queries <= count, "{}: {} queries need as many parts, not {}", kName, queries, count);
  assume_parts(kName, graph, cache, parts, head, queries);
  // Gathering each part's own row takes one more stage, but many wide queries would fill the arena.
  constexpr uint32_t kMostCols = 4096, kMostUngathered = 32;
  const uint32_t group = shape.cols / graph[k].shape.cols;
  const bool gathers = (head > kSliceCols || count > kMostUngathered) && queries * group * head > kMostCols;
  const auto op_for = [=](uint32_t heads) {
    Op op = PartAttention{options, heads, queries, gathers}.op();
    if (queries != shape.rows || gathers) op.attributes["queries"] = queries;
    if (gathers) op.attributes["gathered"] = 1;
    return op;
  };
  Op op = op_for(group);
  op.sharding = by_heads(options, op_for);
  std::vector tables{parts.spans, parts.owners};
  if (gathers) {
    tables.pop_back();
    for (Value* rows : {&q, &k, &v}) {
      const std::string name = graph[*rows].name + "_of_parts";
      *rows = graph.named(name, gather(graph, *rows, parts.owners));
    }
  }
  return graph.add(std::move(op),
                   attention_inputs({q, as_cached(graph, k, cache, "fp8"), as_cached(graph, v, cache, "fp8"),
                                     cache.data, parts.pages},
                                    options, tables),
                   {DType::kF32, count, shape.cols / head * part_cols(head)});
}

Value block_attention_part(Graph& graph, Value q, Value k, Value v, const KvCache& cache,
                           const KvSplits& parts, const AttentionOptions& options, uint32_t least,
                           const Turns& turns) {
  constexpr std::string_view kName = "attention_part";
  const auto [shape, keys] = block_shape(kName, graph, q, k, v, cache, options);
  const uint32_t head = options.head, count = graph[parts.spans].shape.rows;
  require(options.window == 0, "{}: a block in parts has no window", kName);
  require(turns.owners != 0 && turns.owners % shape.rows == 0 && turns.each != 0 &&
              turns.owners <= count / turns.each,
          "{}: {} parts cannot go round {} owners of {} rows, {} at a time", kName, count, turns.owners,
          shape.rows, turns.each);
  assume_parts(kName, graph, cache, parts, head, std::nullopt);
  const auto op_for = [=, keys = keys, repeats = turns.owners / shape.rows](uint32_t heads) {
    return PartAttention{options, heads, turns.owners, false, keys, least, repeats, turns.each}.op();
  };
  Op op = op_for(shape.cols / graph[k].shape.cols);
  op.sharding = by_heads(options, op_for);
  return graph.add(std::move(op),
                   attention_inputs({q, as_cached(graph, k, cache, "fp8"), as_cached(graph, v, cache, "fp8"),
                                     cache.data, parts.pages},
                                    options, {parts.spans}),
                   {DType::kF32, count, shape.cols / head * part_cols(head)});
}

}  // namespace headrace::ops
