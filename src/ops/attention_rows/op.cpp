#include "ops/attention_rows/op.h"

#include <array>

#include "graph/expect.h"
#include "graph/op.h"
#include "ops/attention/reference.h"

namespace headrace::ops {
namespace {

class AttentionRows final : public Op {
 public:
  AttentionRows(uint32_t head, uint32_t window, uint32_t group)
      : head_(head), window_(window), group_(group) {}

  std::string_view name() const override { return "attention_rows"; }
  Attributes attributes() const override { return {{"head", head_}, {"window", window_}}; }
  Reach reach(size_t input) const override { return input <= kV ? Reach::kTiles : Reach::kTable; }

  /// Neighbouring heads share their keys.
  Grain grain() const override {
    return {.rows = kPanelRows,
            .cols = head_,
            .bytes = uint64_t{8} * kTileBytes,
            .heavy = true,
            .column = 1,
            .both_units = true};
  }

  void evaluate(std::span<const Matrix> inputs, const Matrix& result) const override {
    const int64_t start = inputs[kPositions].integer(0);
    for (uint32_t row = 0; row < result.rows; ++row) {
      for (uint32_t col = 0; col < result.cols; col += head_) {
        SeenKeys seen(head_, col / head_ / group_);
        seen.add_history(inputs, {.row = row, .earlier = row, .position = start + row}, window_);
        seen.attend(&inputs[kQ](row, col), &result(row, col));
      }
    }
  }

  Place lower(Lowering& lowering, const Region& region) const override {
    const uint8_t last = lowering.new_register(), first = window_ == 0 ? 0 : lowering.new_register();
    lowering.read(last, kPositions, 0, 0);
    if (window_ != 0) {
      const auto offset = static_cast<int32_t>(int64_t{region.row} + 1 - window_);
      lowering.control(Opcode::kIadd, {.immediate = offset, .dst = first, .src = last}, false);
    }
    const uint32_t kv_col = region.col / head_ / group_ * head_, from = first_fresh_key(region.row, window_);
    const Region fresh{from, region.row + region.rows - from, kv_col, head_};
    lowering.load_tiles(kQ, region, panel(DType::kBf16), kPanelRows);
    lowering.load_pages(
        Lowering::Pages::of_head(kCache, kv_col / head_, attention_tile(head_), 0, first, last));
    lowering.load_woven(
        std::array<Lowering::Run, 2>{{{kK, fresh, key_block(head_)}, {kV, fresh, key_block(head_)}}});
    lowering.compute(Opcode::kAttentionRows, {.rows = region.rows,
                                              .cols = window_,
                                              .depth = head_,
                                              .block = region.row,
                                              .scalar = attention_scale(head_),
                                              .first = first,
                                              .last = last});
    return {};
  }

 private:
  uint32_t head_, window_;
  uint32_t group_;  // query heads for each KV head
};

}  // namespace

Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, uint32_t head,
                     uint32_t window) {
  const uint32_t rows = graph[k].shape.rows;
  const AttentionOptions options{.head = head, .window = window, .span = rows};
  const Shape shape = attention_shape("attention_rows", graph, q, k, v, cache, options);
  assume_history(graph, cache, options, 1);
  return graph.add(std::make_shared<AttentionRows>(head, window, shape.cols / graph[k].shape.cols),
                   {q, k, v, cache.data, cache.pages, cache.positions}, shape);
}

}  // namespace headrace::ops
