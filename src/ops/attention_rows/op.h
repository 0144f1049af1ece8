// The µop: causal attention of one head, of 64 or 128, for `rows` <= 128 queries. They are those from `row`
// on among the step's rows. From row r(start) on, those hold a *segment*: consecutive positions of one
// sequence, from position r(last) on. A query of the segment sees `window` keys, its own included, or with no
// window all up to its own. The result of a query before r(start) is its row of the `singles` rows that
// another operator has computed, or else zeros. All is bf16, but for the pages if `fp8` is set. It comes as
// tiles:
//   - the queries, as panels;
//   - the cached positions [r(first), r(last)), as for `attention`;
//   - a weave of the step's keys and values, as key_block(head) tiles, from first_fresh_key() to the last
//     query, without the first r(skip) blocks;
//   - the singles, as panels, if there are any;
//   - the result, as panels.
// Scores are q . k * scale, with a positive scale. They, the softmax and the sums are float32. What the keys
// and values before r(start) hold does not affect the result.
#pragma once

#include <optional>

#include "isa/address.h"
#include "ops/attention/op.h"

namespace headrace::ops {

constexpr uint32_t kBlockKeys = 64;

/// The keys or the values of one block and one KV head.
HEADRACE_PORTABLE constexpr TileShape key_block(uint32_t head) { return {kBlockKeys, head}; }

/// The first of the step's own keys that `attention_rows` may take, for queries from `row` on.
HEADRACE_PORTABLE constexpr uint32_t first_fresh_key(uint32_t row, uint32_t window) {
  return window == 0 || row < window ? 0 : (row + 1 - window) / kBlockKeys * kBlockKeys;
}

/// A node with singles has them as this input, and its spans as the next.
constexpr uint8_t kSingles = kSpans;

struct AttentionRows {
  static constexpr Mnemonic kMnemonics[]{
      {.name = "attention_rows", .tier = Tier::kWide, .gives_tiles = true, .needs_both_units = true}};

  uint32_t rows = 0, head = 0, row = 0, window = 0;
  float scale = 0;
  Register first, last, start, skip;
  uint32_t singles = 0;
  Flag fp8;

  void fields(auto field) {
    HEADRACE_FIELDS(field, rows, head, row, window, scale, first, last, start, skip, singles, fp8);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;

  DType cache_type() const { return fp8 ? DType::kFp8 : DType::kBf16; }

  /// The blocks of the step's keys that arrive if r(skip) is `skipped`, numbered from the step's first row.
  HEADRACE_PORTABLE PageRange fresh_blocks(int32_t skipped) const {
    const uint32_t from = first_fresh_key(row, window) / kBlockKeys, end = ceil_div(row + rows, kBlockKeys);
    const PageRange sent = tiles_between(skipped, INT32_MAX, end - from);
    return {from + sent.first, sent.count};
  }
};

/// As attention(), where all rows are one span. Only the first row's position is read.
Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, uint32_t head,
                     uint32_t window);

/// Tables that give each tile of kPanelRows rows its segment, which runs at least to the tile's end. A tile
/// with none has a length of zero, and starts at or after the next multiple of kPanelRows.
struct Segments {
  Value pages;  // i32 [tiles, most pages of a sequence]: the pages of the segment's sequence
  Value spans;  // i32 [tiles, 2]: the sequence's cached length, and then the row at which the segment starts
};

/// Attention for a step that holds chunks of several sequences. A row before its tile's segment is copied
/// from `singles`, which is bf16 and as wide as q. If that has no such row, it is zeros. Of `cache`, only the
/// data and the slots are used.
Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, const Segments& segments,
                     std::optional<Value> singles, uint32_t head, uint32_t window);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::AttentionRows& uop, Context& context);
}
