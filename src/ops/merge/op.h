// The µop: one row of attention's result, bf16 [1, cols], from the `rows` results of attention_part in
// `parts`, f32 [rows, heads * part_cols(head)]. It takes those whose element of `owners`, i32 [rows, 1], is
// `row`, each with the weight exp(its log-sum). What the others hold does not affect the result.
#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace headrace::ops {

/// Joins the parts that each of `rows` queries owns. Each needs a part that saw a key.
Value merge(Graph& graph, Value parts, Value owners, uint32_t rows, uint32_t head);

}  // namespace headrace::ops
