#include <algorithm>

#include "graph/expect.h"
#include "graph/op.h"
#include "ops/attention/op.h"
#include "ops/attention/reference.h"

namespace headrace::ops {
namespace {

constexpr uint32_t kLastCol = 0, kFirstCol = 1;  // of KvParts::spans

class AttentionPart final : public Op {
 public:
  AttentionPart(uint32_t head, uint32_t group, uint32_t queries)
      : head_(head), group_(group), queries_(queries) {}

  std::string_view name() const override { return "attention_part"; }
  Attributes attributes() const override { return {{"head", head_}}; }
  Reach reach(size_t input) const override { return input <= kV ? Reach::kWindow : Reach::kTable; }
  Grain grain() const override {
    return {.cols = group_ * part_cols(head_), .bytes = uint64_t{4} * kTileBytes, .heavy = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    for (uint32_t part = 0; part < result.rows; ++part) {
      const auto row = static_cast<uint32_t>(inputs[kOwners].integer(part));
      require(row < queries_, "attention_part: there is no query {}", inputs[kOwners].integer(part));
      for (uint32_t head = 0; head < result.cols / part_cols(head_); ++head) {
        SeenKeys seen(head_, head / group_);
        const int32_t last = inputs[kSpans].integer(part, kLastCol);
        for (int32_t position = inputs[kSpans].integer(part, kFirstCol); position < last; ++position)
          seen.add_cached(inputs[kCache], inputs[kPages], part, position);
        if (part < queries_) seen.add_fresh(inputs[kK], inputs[kV], row);
        float* const out = &result(part, head * part_cols(head_));
        out[head_] = seen.attend(&inputs[kQ](row, head * head_), out);
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const Place out = lowering.result();
    const Registers registers{lowering.new_register(), lowering.new_register(), lowering.new_register()};
    for (uint32_t row = 0; row < region.rows; ++row) {
      for (uint32_t col = 0; col < region.cols; col += grain().cols)
        lower_group(lowering, registers, region.row + row, (region.col + col) / grain().cols,
                    out.from(row, col));
    }
    return out;
  }

 private:
  static constexpr size_t kSpans = kPages + 1, kOwners = kPages + 2;

  struct Registers {
    uint8_t last, first, owner;
  };

  /// The owner is known only at run time, so the part has every query at hand and picks one.
  void lower_group(Lowering& lowering, Registers registers, uint32_t part, uint32_t kv_head,
                   Place out) const {
    const auto [last, first, owner] = registers;
    lowering.read(last, kSpans, part, kLastCol);
    lowering.read(first, kSpans, part, kFirstCol);
    lowering.read(owner, kOwners, part, 0);

    const Place q = lowering.operand(kQ, {0, queries_, kv_head * group_ * head_, group_ * head_});
    const Place k = lowering.operand(kK, {0, queries_, kv_head * head_, head_});
    const Place v = lowering.operand(kV, {0, queries_, kv_head * head_, head_});
    for (uint32_t done = 0; done < group_; done += kAttentionMaxHeads) {
      const uint32_t heads = std::min(group_ - done, kAttentionMaxHeads);
      lowering.load_pages(
          Lowering::Pages::of_head(kCache, kv_head, attention_tile(head_), part, first, last));
      lowering.compute(Opcode::kAttentionPart,
                       {.out = out.from(0, done * part_cols(head_)),
                        .a = q.from(0, done * head_),
                        .b = k,
                        .c = v,
                        .scratch = lowering.scratch(attention_scratch_bytes(heads, head_)),
                        .rows = queries_,
                        .cols = heads * head_,
                        .depth = head_,
                        .block = part < queries_ ? 1U : 0U,
                        .scalar = attention_scale(head_),
                        .first = first,
                        .last = last,
                        .select = owner});
    }
  }

  uint32_t head_;
  uint32_t group_;  // query heads for each KV head
  uint32_t queries_;
};

/// Each part's positions have pages, and none of them is written in this step.
void assume_parts(Graph& graph, const KvCache& cache, const KvParts& parts, uint32_t head, uint32_t queries) {
  const uint32_t page_rows = attention_tile(head).rows;
  const uint64_t longest = uint64_t{graph[parts.pages].shape.cols} * page_rows;
  graph.assume(all_below(graph, parts.pages, graph[cache.data].shape.rows / page_rows));
  graph.assume(all_below(graph, parts.spans, std::min<uint64_t>(longest, INT32_MAX) + 1));
  graph.assume(all_below(graph, parts.owners, queries));
  for (uint32_t part = 0; part < graph[parts.owners].shape.rows; ++part) {
    graph.assume(Unread{.table = graph.table(cache.slots),
                        .pages = graph.table(parts.pages),
                        .lengths = graph.table(parts.spans),
                        .pages_row = part,
                        .page_rows = page_rows,
                        .length_row = part});
  }
}

}  // namespace

Value attention_part(Graph& graph, Value q, Value k, Value v, const KvCache& cache, const KvParts& parts,
                     uint32_t head) {
  constexpr std::string_view kName = "attention_part";
  const Shape kv = kv_shape(kName, graph, k, v, cache.data, head);
  const uint32_t cols = round_up(graph[q].shape.cols, kv.cols), count = graph[parts.owners].shape.rows;
  require(kv.rows <= count, "attention_part: {} queries need as many parts, not {}", kv.rows, count);
  expect_shape(kName, graph[q], {DType::kBf16, kv.rows, cols});
  expect_shape(kName, graph[parts.pages], {DType::kI32, count, graph[parts.pages].shape.cols});
  expect_shape(kName, graph[parts.spans], {DType::kI32, count, 2});
  expect_shape(kName, graph[parts.owners], {DType::kI32, count, 1});
  expect_shape(kName, graph[cache.slots], {DType::kI32, kv.rows, 1});
  assume_parts(graph, cache, parts, head, kv.rows);
  return graph.add(std::make_shared<AttentionPart>(head, cols / kv.cols, kv.rows),
                   {q, k, v, cache.data, parts.pages, parts.spans, parts.owners},
                   {DType::kF32, count, cols / head * part_cols(head)});
}

}  // namespace headrace::ops
