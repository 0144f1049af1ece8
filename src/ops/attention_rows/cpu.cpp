#include <algorithm>
#include <limits>
#include <new>

#include "isa/address.h"
#include "isa/cpu_handler.h"
#include "ops/attention/cpu_fp8.h"
#include "ops/attention_rows/op.h"
#include "ops/matmul/cpu_blocks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/attention_rows/cpu.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu_vectors.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

/// Turns the scores of `keys` keys into weights, and rescales the totals and the sums to match. Row r sees
/// key j if j - r is from `least` to `most`.
void weigh_columns(const ops::AttentionRows& uop, Column* scores, uint32_t keys, int32_t least, int32_t most,
                   Column& largests, Column& totals, Column* sums) {
  const Vector scale = hn::Set(kF32, uop.scale),
               unseen = hn::Set(kF32, -std::numeric_limits<float>::infinity());
  for (uint32_t row = 0; row < uop.rows; row += kLanes) {
    const Vector before = hn::Load(kF32, &largests.rows[row]);
    Vector largest = before;
    for (uint32_t key = 0; key < keys; ++key) {
      const auto ahead =
          hn::Sub(hn::Set(kI32, static_cast<int32_t>(key)), hn::Iota(kI32, static_cast<int32_t>(row)));
      const auto hidden = hn::Or(hn::Lt(ahead, hn::Set(kI32, least)), hn::Gt(ahead, hn::Set(kI32, most)));
      const Vector score = hn::IfThenElse(hn::RebindMask(kF32, hidden), unseen,
                                          hn::Mul(hn::Load(kF32, &scores[key].rows[row]), scale));
      hn::Store(score, kF32, &scores[key].rows[row]);
      largest = hn::Max(largest, score);
    }
    const Vector decay = exp(hn::Sub(before, largest));
    Vector total = hn::Mul(hn::Load(kF32, &totals.rows[row]), decay);
    for (uint32_t key = 0; key < keys; ++key) {
      const Vector weight = exp(hn::Sub(hn::Load(kF32, &scores[key].rows[row]), largest));
      hn::Store(weight, kF32, &scores[key].rows[row]);
      total = hn::Add(total, weight);
    }
    hn::Store(largest, kF32, &largests.rows[row]);
    hn::Store(total, kF32, &totals.rows[row]);
    for (uint32_t col = 0; col < uop.head; ++col)
      hn::Store(hn::Mul(hn::Load(kF32, &sums[col].rows[row]), decay), kF32, &sums[col].rows[row]);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(weigh_columns);

namespace {

/// One head's attention over the keys seen so far.
class RowAttention {
 public:
  explicit RowAttention(const ops::AttentionRows& uop) : uop_(uop) {
    // Finite, so that a row which has seen no key yet has weights of zero.
    std::ranges::fill(largests_.rows, -1e30F);
  }

  void set_queries(const Matrix& tile, uint32_t col, uint32_t cols) {
    to_columns(tile, uop_.rows, cols, &queries_[col]);
  }

  /// Keys are numbered from the step's first row, and these are from `start` on.
  void take_keys(const Matrix& keys, uint32_t count, int64_t start) {
    widen_block(page_.of(keys, count, uop_.head), count, uop_.head, block_[0], kMostCols);
    std::fill_n(scores_, round_up(count, kSumsAtOnce), Column{});
    add_products(scores_, count, {block_[0], kMostCols, 1}, queries_, uop_.head, uop_.rows);
    const auto near = [](int64_t distance) {
      return static_cast<int32_t>(std::clamp<int64_t>(distance, -1024, 1024));
    };
    const int64_t most = uop_.row - start, least = uop_.window == 0 ? INT32_MIN : most + 1 - uop_.window;
    HWY_DYNAMIC_DISPATCH(weigh_columns)(uop_, scores_, count, near(least), near(most), largests_, totals_,
                                        sums_);
  }

  void take_values(const Matrix& values, uint32_t count) {
    widen_block(page_.of(values, count, uop_.head), count, uop_.head, block_[0], kMostCols);
    add_products(sums_, uop_.head, {block_[0], 1, kMostCols}, scores_, count, uop_.rows);
  }

  /// Turns the sums into results. Those of the first `outside` rows, which are before the segment, are zeros.
  void finish(uint32_t outside) {
    for (uint32_t col = 0; col < uop_.head; ++col) {
      std::fill_n(sums_[col].rows, outside, 0.0F);
      for (uint32_t row = outside; row < uop_.rows; ++row) sums_[col].rows[row] /= totals_.rows[row];
    }
  }

  void set_results(const Matrix& tile, uint32_t rows, uint32_t first, uint32_t cols) {
    for (uint32_t row = 0; row < rows; ++row) {
      for (uint32_t col = 0; col < cols; ++col)
        sums_[first + col].rows[row] = from_bf16(tile.row<uint16_t>(row)[col]);
    }
  }

  void write(const Matrix& out, uint32_t first, uint32_t cols) {
    from_columns(&sums_[first], uop_.rows, cols, out);
  }

 private:
  static constexpr uint32_t kMostCols = 128;

  Column queries_[kMostCols] = {}, sums_[kMostCols] = {}, scores_[ops::kBlockKeys] = {};
  Column largests_{}, totals_{};
  float block_[ops::kBlockKeys][kMostCols] = {};
  WidenedRows page_;
  const ops::AttentionRows& uop_;
};
static_assert(sizeof(RowAttention) <= kWorkspaceFloats * sizeof(float));

}  // namespace

Task run(const ops::AttentionRows& uop, Context& context) {
  constexpr TileShape kPanel = panel(DType::kBf16);
  const uint32_t head = uop.head;
  auto& attention = *new (context.workspace()) RowAttention(uop);
  for (uint32_t col = 0; col < head; col += kPanel.cols) {
    const Matrix queries = co_await context.next_tile(kPanel, DType::kBf16);
    attention.set_queries(queries, col, kPanel.cols);
  }

  const uint32_t end = uop.row + uop.rows, start = std::min<uint32_t>(context.reg(uop.start), end);
  const TileShape page_shape = ops::attention_tile(head);
  const int64_t first = context.reg(uop.first), last = context.reg(uop.last);
  const PageRange pages = pages_of(context.reg(uop.first), context.reg(uop.last), page_shape.rows);
  for (uint32_t page = pages.first; page < pages.first + pages.count; ++page) {
    const Matrix tile = co_await context.next_tile(page_shape, uop.cache_type());
    // Rows outside the range are never read: another core may be appending to them.
    const int64_t top = int64_t{page} * page_shape.rows, from = std::max(first, top);
    const auto count = static_cast<uint32_t>(std::min(last, top + page_shape.rows) - from);
    attention.take_keys(tile.from(from - top, 0), count, from - last + start);
    attention.take_values(tile.from(from - top, head), count);
  }

  const PageRange blocks = uop.fresh_blocks(context.reg(uop.skip));
  for (uint32_t block = blocks.first; block < blocks.first + blocks.count; ++block) {
    const uint32_t top = block * ops::kBlockKeys, bottom = std::min(top + ops::kBlockKeys, end);
    const uint32_t from = std::clamp(start, top, bottom);
    const Matrix keys = co_await context.next_tile(ops::key_block(head), DType::kBf16);
    if (from < bottom) attention.take_keys(keys.from(from - top, 0), bottom - from, from);
    const Matrix values = co_await context.next_tile(ops::key_block(head), DType::kBf16);
    if (from < bottom) attention.take_values(values.from(from - top, 0), bottom - from);
  }

  const uint32_t outside = std::max(start, uop.row) - uop.row;
  attention.finish(outside);
  for (uint32_t col = 0; uop.singles != 0 && col < head; col += kPanel.cols) {
    const Matrix singles = co_await context.next_tile(kPanel, DType::kBf16);
    attention.set_results(singles, std::min(outside, uop.singles), col, kPanel.cols);
  }
  for (uint32_t col = 0; col < head; col += kPanel.cols) {
    const Matrix out = co_await context.next_result(DType::kBf16);
    attention.write(out, col, kPanel.cols);
  }
}

}  // namespace headrace::cpu
#endif
