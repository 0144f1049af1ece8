// The µop: one row's attention for 1, 2 or 4 KV heads, each with up to kAttentionMaxHeads query heads.
// q and out are [1, cols], with `head` columns (64 or 128) a head, and are bf16. The keys are
//   - the cached positions [r(first), r(last)), which arrive as pages_of(first, last), each page as an
//     attention_tile(head) for each KV head. What they hold outside the range must not affect the result; and
//   - the new tokens, which are the `fresh` rows (1 to kAttentionMaxFresh) of k and v
//     [fresh, kv_heads * head], which this step computed.
// The pages, k and v are all bf16 or all fp8. With fp8, a GPU reads q as f16, and saturates it.
// Scores are q . k * scale. They, the softmax and the sums are float32.
//
// The µop attention_part is the same for one KV head and row r(row) of q [rows, cols]. If `fresh` is 1, that
// row of k and v [rows, head] is its one fresh key. out is f32, with part_cols(head) columns a head. If there
// is no key, the output is zero and the log-sum is minus infinity. ops/merge joins the parts.
#pragma once

#include "isa/operator.h"

namespace headrace::ops {

constexpr uint32_t kAttentionMaxHeads = 8;
constexpr uint32_t kAttentionMaxFresh = 16;
/// Each KV head needs a warp of its own, also in a core with two streams.
constexpr uint32_t kAttentionMaxKvHeads = kComputeWarps / kMaxStreams;

/// One page of one KV head: each row is a position's key and then its value. In fp8 it is half a slot.
HEADRACE_PORTABLE constexpr TileShape attention_tile(uint32_t head) {
  return {kTileBytes / (4 * head), 2 * head};
}

/// A head's result from a part of its keys: its output, the log of its sum of exp(score), and three zeros.
HEADRACE_PORTABLE constexpr uint32_t part_cols(uint32_t head) { return head + 4; }

/// From each warp for each head of one KV head: an output, its largest score and its sum of weights, and
/// padding.
HEADRACE_PORTABLE uint32_t attention_scratch_bytes(uint32_t heads, uint32_t head) {
  return kComputeWarps * heads * (head + 4) * 4;
}

/// The inputs of attention's nodes. In place of positions, attention_part has spans and owners.
enum AttentionInput : uint8_t { kQ, kK, kV, kCache, kPages, kPositions, kSpans = kPositions, kOwners };

struct Attention {
  enum Variant : uint8_t { kWhole, kPart };
  static constexpr Mnemonic kMnemonics[]{{.name = "attention", .works_in_place = true},
                                         {.name = "attention_part"}};

  Place out, q, k, v, scratch;
  uint32_t rows = 0, cols = 0, head = 0;
  uint16_t fresh = 0;
  uint16_t kv_heads = 0;  // 0: one
  float scale = 0;
  Register first, last, row;
  Variant variant = kWhole;

  void fields(auto field) {
    if (variant == kWhole)
      return HEADRACE_FIELDS(field, out, q, k, v, scratch, fresh, cols, head, kv_heads, scale, first, last);
    HEADRACE_FIELDS(field, out, q, k, v, scratch, rows, cols, head, fresh, scale, first, last, row);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;

  uint32_t kv_head_count() const { return kv_heads == 0 ? 1 : kv_heads; }

  /// The part of matches() that attention_rows shares. Returns the column of k and v for the query heads.
  uint32_t matches_heads(check::Fit& f) const;
};

/// A paged KV cache and the tables that place a step's rows in it. All are inputs of the graph.
struct KvCache {
  /// bf16 or fp8 [pages * attention_tile(head).rows, kv_heads * 2 * head]. A row is a position: for each KV
  /// head, its key and then its value. Attention sees the step's own keys and values as the cache will hold
  /// them, so its result does not depend on how a sequence is cut into steps.
  Value data;
  Value pages;      // i32 [sequences, most pages of a sequence]: each sequence's pages, in order
  Value positions;  // i32 [sequences * span, 1]: each row's position in its sequence
  Value slots;      // i32 [rows, 1]: the row of `data` that takes each row's key and value
};

struct AttentionOptions {
  uint32_t head = 0;
  uint32_t window = 0;  // a query sees this many keys, its own included; 0 means all
  /// Each run of `span` rows (at most kAttentionMaxFresh) holds consecutive positions of one sequence.
  uint32_t span = 1;
};

/// Causal attention of q [rows, heads * head] over the cache and over this step's k and v
/// [rows, kv_heads * head], scaled by 1 / sqrt(head). It reads only positions from before this step.
/// The result is that of the sequences in `cache.pages`, which may have only the first of the rows.
Value attention(Graph& graph, Value q, Value k, Value v, const KvCache& cache,
                const AttentionOptions& options);

/// Tables that cut the sequences of a step into KV splits, or *parts*. They may differ in every step.
struct KvSplits {
  Value pages;   // i32 [parts, most pages of a sequence]: the pages of each part's sequence
  Value spans;   // i32 [parts, 2]: the end of each part's cached positions, and then their start
  Value owners;  // i32 [parts, 1]: each part's sequence, which is its row of q
};

/// A row of the result for each part. The sequences are the first `queries` rows of q, or with 0 all. As many
/// of the first parts also see their sequence's row of k and v. Of `cache`, only the data and the slots are
/// used.
Value attention_part(Graph& graph, Value q, Value k, Value v, const KvCache& cache, const KvSplits& parts,
                     uint32_t head, uint32_t queries = 0);

/// Checks k, v and the cache against each other, and returns the shape of k.
Shape kv_shape(std::string_view op, const Graph& graph, Value k, Value v, Value cache, uint32_t head);

/// Likewise with q and the slots, and returns the shape of q.
Shape attention_shape(std::string_view op, const Graph& graph, Value q, Value k, Value v,
                      const KvCache& cache, const AttentionOptions& options);

/// Keys or values, rounded to the cache's type. The name of a new node ends in `suffix`.
Value as_cached(Graph& graph, Value fresh, const KvCache& cache, std::string_view suffix);

/// Every element of `pages` is a page of `cache`. Returns how many positions a row of it can hold.
uint32_t assume_pages(Graph& graph, Value cache, Value pages, uint32_t head);

/// No slot holds a cached position of a row of `pages`, whose number of those is in that row of `lengths`.
void assume_unread(Graph& graph, Value slots, Value pages, Value lengths, uint32_t head);

/// The earlier positions of the first `rows` rows have pages, and none of them is written in this step.
void assume_history(Graph& graph, const KvCache& cache, const AttentionOptions& options, uint32_t rows);

/// Writes k and v to the cache. It comes after the plane's last use in the graph. The slots must be
/// distinct, and none may hold a position that this step attends to.
void append(Graph& graph, Value k, Value v, const KvCache& cache, uint32_t head);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::Attention& uop, Context& context);
}
