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

/// As attention(), where all rows are one span. Only the first row's position is read.
Value attention_rows(Graph& graph, Value q, Value k, Value v, const KvCache& cache, uint32_t head,
                     uint32_t window);

}  // namespace headrace::ops
