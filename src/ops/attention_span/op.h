// The µop: a part of the attention of `rows` consecutive rows of one sequence, which share each page that it
// takes. They have one KV head, with `group` query heads of 64 or 128 columns, and so up to kSpanQueries
// *queries*. q is bf16 [rows, group * head]. The keys are
//   - the sinks and the cached positions [r(first), r(last)), as for `attention`; and
//   - the `fresh` rows of k and v [fresh, head], if that is not zero. The last `rows` of them belong to the
//     rows of q, each of which sees them up to its own. Whatever a later row holds, even a NaN, does not
//     reach a query's result.
// out is f32 [1, rows * group * part_cols(head)]. It has what attention_part gives for each row in turn.
#pragma once

#include "ops/attention/op.h"

namespace headrace::ops {

constexpr uint32_t kSpanQueries = kAttentionMaxKvHeads * kAttentionMaxHeads;

struct AttentionSpan {
  static constexpr Mnemonic kMnemonics[]{{.name = "attention_span", .needs_both_units = true}};

  Place out, q, k, v, scratch;
  float scale = 0, soft_cap = 0;
  uint16_t head = 0, sinks = 0;
  uint8_t rows = 0, group = 0, fresh = 0;
  Register first, last;

  void fields(auto field) {
    HEADRACE_FIELDS(field, out, q, k, v, scratch, rows, group, head, fresh, scale, first, last);
    HEADRACE_FIELDS(field, soft_cap, sinks);
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  void takes(check::Taker& t) const;
  struct Gpu;

  /// The queries are numbered row by row, and divided evenly among 1, 2 or 4 *teams*.
  HEADRACE_PORTABLE uint32_t queries() const { return uint32_t{rows} * group; }
  HEADRACE_PORTABLE uint32_t teams() const {
    if (queries() <= kAttentionMaxHeads) return 1;
    return queries() <= 2 * kAttentionMaxHeads ? 2 : 4;
  }
  HEADRACE_PORTABLE uint32_t team_queries() const { return ceil_div(queries(), teams()); }

  HEADRACE_PORTABLE uint32_t fresh_seen_by(uint32_t query) const { return fresh - rows + query / group + 1; }
  HEADRACE_PORTABLE uint32_t sink_of(uint32_t query) const { return sinks - group + query % group; }
};

/// As attention_part(), without a window, for runs of `together` rows, which divides the span. Each run has
/// as many of the parts, in order, and its first part also sees the span's own keys and the sinks. A row of
/// the result has, for each KV head, that head's columns for each row of the run. The owners are not used.
Value attention_span(Graph& graph, Value q, Value k, Value v, const KvCache& cache, const KvSplits& parts,
                     const AttentionOptions& options, uint32_t together);

}  // namespace headrace::ops

namespace headrace::cpu {
Task run(const ops::AttentionSpan& uop, Context& context);
}
