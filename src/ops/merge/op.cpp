#include "ops/merge/op.h"

#include <algorithm>
#include <cmath>

#include "graph/op.h"

namespace headrace::ops {
namespace {

/// Where a row's results lie among the parts.
struct Parts : SpanLayout {
  uint32_t head = 0;
  uint32_t count = 0;  // that may be a row's own

  uint32_t owner_of(uint32_t row) const { return row - row % together; }
  uint32_t first_of(uint32_t row) const { return together == 1 ? 0 : row / together * count; }
  uint32_t col_of(uint32_t row, uint32_t col) const {
    const uint32_t number = col / head;
    return ((number / group * together + row % together) * group + number % group) * part_cols(head);
  }

  float merged(Matrices in, uint32_t row, uint32_t col) const {
    const uint32_t start = col_of(row, col);
    float log_sum = -INFINITY, sum = 0;
    for (uint32_t part = first_of(row); part < first_of(row) + count; ++part) {
      const float own = in[0](part, start + head);
      if (!std::cmp_equal(in[1].integer(part), owner_of(row)) || own == -INFINITY) continue;
      const float joint = std::max(own, log_sum) + std::log1p(std::exp(-std::abs(own - log_sum)));
      sum = sum * std::exp(log_sum - joint) + in[0](part, start + col % head) * std::exp(own - joint);
      log_sum = joint;
    }
    return log_sum == -INFINITY ? NAN : sum;
  }

  /// If rows are together, only the heads of one KV head lie side by side.
  Place lower(Lowering& lowering, const Region& region) const {
    const uint32_t end = region.col + region.cols, adjacent = together == 1 ? end : group * head;
    std::optional<Place> out;
    for (uint32_t row = region.row; row < region.row + region.rows; ++row) {
      Merge uop{.rows = count, .head = head, .row = owner_of(row)};
      for (uint32_t col = region.col; col < end; col += uop.cols) {
        uop.cols = std::min(adjacent - col % adjacent, end - col);
        uop.owners = lowering.operand(1, {first_of(row), count, 0, 1});
        uop.parts =
            lowering.operand(0, {first_of(row), count, col_of(row, col), uop.cols / head * part_cols(head)});
        if (!out) out = lowering.result();
        uop.out = out->from(row - region.row, col - region.col);
        lowering.compute(uop);
      }
    }
    return *out;
  }
};

}  // namespace

Value merge(Graph& graph, Value parts, Value owners, uint32_t rows, uint32_t head_dim,
            const SpanLayout& layout) {
  require(head_dim == padded_head(head_dim), "merge: the head size is {}; expected a power of two from 64",
          head_dim);
  const uint32_t head = slice_cols(head_dim);  // each slice has a log-sum, and so is merged as a head
  const auto [together, group] = layout;
  require(together != 0 && rows >= together && rows % together == 0 && group != 0,
          "merge: {} rows cannot be runs of {}, in groups of {} heads", rows, together, group);
  const uint32_t runs = together == 1 ? 1 : rows / together, count = ceil_div(graph[parts].shape.rows, runs);
  const uint32_t group_cols = together * group * part_cols(head),
                 heads = ceil_div(graph[parts].shape.cols, group_cols) * group;
  expect_shape("merge", graph[parts], {DType::kF32, runs * count, heads / group * group_cols});
  expect_shape("merge", graph[owners], {DType::kI32, runs * count, 1});

  // Wide heads have so many slices, and large batches so many parts, that a core's share of them would take
  // the room of several slots.
  constexpr uint32_t kMostBytes = 56 << 10, kFewParts = 32;
  const uint32_t bytes = 4 * count * part_cols(head), widest = head_dim > head || count > kFewParts
                                                                   ? std::max(kMostBytes / bytes, 1U) * head
                                                                   : UINT32_MAX;

  // It reads many times what it writes, so it is heavy: a consumer of whole rows should not repeat it.
  Op op{.name = "merge",
        .attributes = {{"head", head}},
        .reaches = {Reach::kWindow},
        .grain = {.cols = head, .bytes = bytes, .widest = widest, .heavy = true}};
  const Parts own{layout, head, count};
  if (together != 1) op.attributes.insert({{"together", together}, {"group", group}, {"splits", count}});
  op.evaluate = [=](Matrices in, const Matrix& out) {
    out.fill([&](uint32_t row, uint32_t col) { return own.merged(in, row, col); });
  };
  op.lower = std::bind_front(&Parts::lower, own);
  op.sharding.needs = together == 1 ? by_whole(head, part_cols(head)) : by_whole(group * head, group_cols);
  return graph.add(op, {parts, owners}, {DType::kBf16, rows, heads * head});
}

}  // namespace headrace::ops
