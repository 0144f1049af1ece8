#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numbers>
#include <span>
#include <vector>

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

HWY_INLINE Vector weight_of(Vector score, Vector largest) {
  return quick_exp2(hn::Mul(hn::Sub(score, largest), hn::Set(kF32, std::numbers::log2e_v<float>)));
}

/// Turns the scores of `keys` keys into weights, and rescales the totals and the sums to match. A row sees
/// the keys from its element of `seen[0]` up to that of `seen[1]`.
void weigh_columns(const ops::AttentionRows& uop, Column* scores, uint32_t keys, const Column* seen,
                   Column& largests, Column& totals, Column* sums) {
  const Vector scale = hn::Set(kF32, uop.soft_cap == 0 ? uop.scale : uop.soft_cap),
               unseen = hn::Set(kF32, -std::numeric_limits<float>::infinity());
  for (uint32_t row = 0; row < uop.rows; row += kLanes) {
    const Vector before = hn::Load(kF32, &largests.rows[row]);
    const Vector first = hn::Load(kF32, &seen[0].rows[row]), end = hn::Load(kF32, &seen[1].rows[row]);
    Vector largest = before;
    for (uint32_t key = 0; key < keys; ++key) {
      const Vector number = hn::Set(kF32, static_cast<float>(key));
      const Vector score = hn::IfThenElse(hn::Or(hn::Lt(number, first), hn::Ge(number, end)), unseen,
                                          hn::Mul(hn::Load(kF32, &scores[key].rows[row]), scale));
      hn::Store(score, kF32, &scores[key].rows[row]);
      largest = hn::Max(largest, score);
    }
    const Vector decay = weight_of(before, largest);
    Vector total = hn::Mul(hn::Load(kF32, &totals.rows[row]), decay);
    for (uint32_t key = 0; key < keys; ++key) {
      const Vector weight = weight_of(hn::Load(kF32, &scores[key].rows[row]), largest);
      hn::Store(weight, kF32, &scores[key].rows[row]);
      total = hn::Add(total, weight);
    }
    hn::Store(largest, kF32, &largests.rows[row]);
    hn::Store(total, kF32, &totals.rows[row]);
    for (uint32_t col = 0; col < ops::task_shape(uop.head).cols; ++col)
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

/// One head's attention over the keys seen so far. Each block of keys comes in tiles, and then its values.
class RowAttention {
 public:
  /// Some keys. They are numbered from the step's first row, and the cached ones come just before the first
  /// segment.
  struct Block {
    int64_t first = 0;
    uint32_t count = 0;
    bool is_cached = false;
  };

  RowAttention(const ops::AttentionRows& uop, void* workspace, int32_t start, uint32_t breaks)
      : uop_(uop),
        cols_(ops::task_shape(uop.head).cols),
        start_(start),
        breaks_(breaks),
        queries_(words_in(uop.head, word_)),
        work_(*new (workspace) Work) {
    std::fill_n(work_.sums, cols_, Column{});
    // Finite, so that a row which has seen no key yet has weights of zero.
    std::ranges::fill(largests_.rows, -1e30F);
  }

  void add_sink(float score) {
    std::ranges::fill(largests_.rows, score);
    std::ranges::fill(totals_.rows, 1.0F);
  }

  void set_queries(const Matrix& tile, uint32_t col, uint32_t cols) {
    to_columns(tile, uop_.rows, cols, &queries_[words_in(col, word_)], word_);
  }

  /// Takes what it needs of `cols` columns from `col` on, of rows that are a key and then its value.
  void take(const Block& block, const Matrix& tile, uint32_t col, uint32_t cols) {
    const uint32_t head = uop_.head, values = head + uop_.phase;
    if (block.count == 0) return;
    if (col < head) take_keys(block, tile, col, std::min(cols, head));
    if (values >= col && values < col + cols) take_values(block, tile.from(0, values - col));
  }

  /// Turns the sums into results. Those of the first `outside` rows, which are before the segment, are zeros.
  void finish(uint32_t outside) {
    for (Column& sums : std::span(work_.sums, cols_)) {
      std::fill_n(sums.rows, outside, 0.0F);
      for (uint32_t row = outside; row < uop_.rows; ++row) sums.rows[row] /= totals_.rows[row];
    }
  }

  void set_results(const Matrix& tile, uint32_t rows, uint32_t first, uint32_t cols) {
    for (uint32_t row = 0; row < rows; ++row) {
      for (uint32_t col = 0; col < cols; ++col)
        work_.sums[first + col].rows[row] = from_bf16(tile.row<uint16_t>(row)[col]);
    }
  }

  void write(const Matrix& out, uint32_t first, uint32_t cols) {
    from_columns(&work_.sums[first], uop_.rows, cols, out);
  }

 private:
  struct Work {
    Column sums[ops::task_shape(ops::kMaxHeadDim).cols], scores[ops::key_block(64).rows];
    alignas(64) float block[kTileBytes / 2];
    WidenedRows page;
  };
  static_assert(sizeof(Work) <= kWorkspaceFloats * sizeof(float));

  void take_keys(const Block& block, const Matrix& keys, uint32_t col, uint32_t cols) {
    const uint32_t words = words_in(cols, word_);
    widen_block(work_.page.of(keys, block.count, cols), block.count, cols, work_.block, words, word_);
    const uint32_t count = round_up(block.count, sums_at_once(word_));
    std::fill(work_.block + size_t{block.count} * words, work_.block + size_t{count} * words, 0.0F);
    if (col == 0) std::fill_n(work_.scores, count, Column{});
    add_products(work_.scores, count, {work_.block, words * sizeof(float), word_},
                 &queries_[words_in(col, word_)], words, uop_.rows);
  }

  void weigh(const Block& block) {
    for (uint32_t key = 0; uop_.soft_cap != 0 && key < block.count; ++key) {
      for (float& score : std::span(work_.scores[key].rows, uop_.rows))
        score = std::tanh(score * uop_.scale / uop_.soft_cap);
    }
    Column seen[2] = {};
    for (uint32_t row = 0; row < uop_.rows; ++row) {
      const int64_t shift = uop_.shift_of(row, start_, breaks_),
                    first = block.first + (block.is_cached ? shift : 0);
      const int64_t end = int64_t{uop_.row} + row + 1, reach = uop_.window == 0 ? first : end - uop_.window;
      seen[0].rows[row] =
          static_cast<float>((block.is_cached ? reach : std::max(reach, start_ + shift)) - first);
      seen[1].rows[row] = static_cast<float>(end - first);
    }
    HWY_DYNAMIC_DISPATCH(weigh_columns)(uop_, work_.scores, block.count, seen, largests_, totals_,
                                        work_.sums);
  }

  void take_values(const Block& block, const Matrix& values) {
    weigh(block);
    const uint32_t stride = round_up(block.count, 16U);
    widen_transposed(work_.page.of(values, block.count, cols_), block.count, cols_, work_.block, stride,
                     Word::kFloat);
    for (uint32_t key = 0; breaks_ != 0 && key < block.count; ++key) screen(key, stride);
    add_products(work_.sums, cols_, {work_.block, stride * sizeof(float)}, work_.scores, block.count,
                 uop_.rows);
  }

  /// Even a weight of zero would let another segment's NaN through. So only the rows that see one get it.
  void screen(uint32_t key, size_t stride) {
    bool is_finite = true;
    for (uint32_t col = 0; col < cols_; ++col) is_finite &= std::isfinite(work_.block[col * stride + key]);
    if (is_finite) return;
    for (uint32_t col = 0; col < cols_; ++col) work_.block[col * stride + key] = 0;
    for (uint32_t row = 0; row < uop_.rows; ++row) {
      if (work_.scores[key].rows[row] != 0) totals_.rows[row] = NAN;
    }
  }

  Column largests_{}, totals_{};
  const ops::AttentionRows& uop_;
  uint32_t cols_;
  int32_t start_;
  uint32_t breaks_;
  Word word_ = fastest_word();   // of the queries and the keys
  std::vector<Column> queries_;  // those of a wide head do not fit the workspace
  Work& work_;
};

}  // namespace

Task run(const ops::AttentionRows& uop, Context& context) {
  constexpr TileShape kPanel = panel(DType::kBf16);
  const uint32_t head = uop.head, cols = ops::task_shape(head).cols;
  const uint32_t end = uop.row + uop.rows, start = std::min<uint32_t>(context.reg(uop.start), end);
  // A coroutine's own frame is not aligned for vectors.
  const auto attention =
      std::make_unique<RowAttention>(uop, context.workspace(), start, context.reg(uop.breaks));
  if (uop.sinks != 0) {
    const Matrix sinks = co_await context.next_tile(ops::kSinksTile, DType::kF32);
    attention->add_sink(sinks.get(uop.sinks - 1));
  }
  for (uint32_t col = 0; col < head; col += kPanel.cols) {
    const Matrix queries = co_await context.next_tile(kPanel, DType::kBf16);
    attention->set_queries(queries, col, kPanel.cols);
  }

  const TileShape page_shape = ops::attention_tile(head);
  const int64_t first = context.reg(uop.first), last = context.reg(uop.last);
  const PageRange pages = pages_of(context.reg(uop.first), context.reg(uop.last), page_shape.rows);
  for (uint32_t page = pages.first; page < pages.first + pages.count; ++page) {
    // Rows outside the range are never read: another core may be appending to them.
    const int64_t top = int64_t{page} * page_shape.rows, from = std::max(first, top);
    const auto count = static_cast<uint32_t>(std::min(last, top + page_shape.rows) - from);
    for (uint32_t col = 0; col < uop.page_cols(); col += page_shape.cols) {
      const Matrix tile = co_await context.next_tile(page_shape, uop.cache_type());
      attention->take({from - last + start, count, true}, tile.from(from - top, 0), col, page_shape.cols);
    }
  }

  const TileShape block_shape = ops::key_block(head);
  const PageRange blocks = uop.fresh_blocks(context.reg(uop.skip), block_shape.rows);
  for (uint32_t block = blocks.first; block < blocks.first + blocks.count; ++block) {
    const uint32_t top = block * block_shape.rows, bottom = std::min(top + block_shape.rows, uop.keys_end());
    const uint32_t from = std::clamp(start, top, bottom);
    for (uint32_t col = 0; col <= head; col += block_shape.cols) {
      const Matrix tile = co_await context.next_tile(block_shape, DType::kBf16);
      attention->take({from, bottom - from}, tile.from(from - top, 0),
                      col < head ? col : head + uop.values_col(), block_shape.cols);
    }
  }

  const uint32_t outside = std::max(start, uop.row) - uop.row;
  attention->finish(outside);
  for (uint32_t col = 0; uop.singles != 0 && col < cols; col += kPanel.cols) {
    const Matrix singles = co_await context.next_tile(kPanel, DType::kBf16);
    attention->set_results(singles, std::min(outside, uop.singles), col, kPanel.cols);
  }
  for (uint32_t col = 0; col < cols; col += kPanel.cols) {
    const Matrix out = co_await context.next_result(DType::kBf16);
    attention->write(out, col, kPanel.cols);
  }
}

}  // namespace headrace::cpu
#endif
