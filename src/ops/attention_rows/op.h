// The µop: causal attention of one head, of 64 or 128, for `rows` <= 128 queries. They are those from `row`
// on among the step's rows, which hold consecutive positions of one sequence, from position r(last) on. A
// query sees `window` keys, its own included, or with no window all up to its own. All is bf16, and comes as
// tiles:
//   - the queries, as panels;
//   - the cached positions [r(first), r(last)), as for `attention`;
//   - a weave of the step's keys and values, as key_block(head) tiles, from first_fresh_key() to the last
//   query;
//   - the result, as panels.
// Scores are q . k * scale, with a positive scale. They, the softmax and the sums are float32.
#pragma once

#include "ops/attention/op.h"

namespace headrace::ops {

constexpr uint32_t kBlockKeys = 64;

/// The keys or the values of one block and one KV head.
HEADRACE_PORTABLE constexpr TileShape key_block(uint32_t head) { return {kBlockKeys, head}; }

/// The first of the step's own keys that `attention_rows` takes, for queries from `row` on.
HEADRACE_PORTABLE constexpr uint32_t first_fresh_key(uint32_t row, uint32_t window) {
  return window == 0 || row < window ? 0 : (row + 1 - window) / kBlockKeys * kBlockKeys;
}

struct AttentionRows {
  static constexpr Mnemonic kMnemonics[]{
      {.name = "attention_rows", .is_wide = true, .gives_tiles = true, .needs_both_units = true}};

  uint32_t rows = 0, head = 0, row = 0, window = 0;
  float scale = 0;
  Register first, last;

  void fields(auto field) { HEADRACE_FIELDS(field, rows, head, row, window, scale, first, last); }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;
};

/// As attention(), where all rows are one span. Only the first row's position is read.
Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, uint32_t head,
                     uint32_t window);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::AttentionRows& uop, Context& context);
}
