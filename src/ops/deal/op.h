// Dealing many tokens to the experts that they have chosen, and bringing the results back.
//
// Each expert in turn takes as many *slots* of 128 rows as its tokens fill, and those lie there in order.
// There are deal_slots() slots, which is enough for any choices.
//
// `deal`: from the i32 choices [tokens <= 4096, top <= 32], which come as panels, `count` entries of a list
// from entry `first` on. A token has chosen each expert that is in its row and below `experts`. The lists are
//   0  a column with each row's token. An unused row has its own number, modulo the tokens.
//   1  a row with each slot's expert, or -1.
//   2  a column with `top` entries for each token: its rows, from the first on, and then zeros.
//
// `combine`: out [rows, cols] = the sum, from the first on, of each run of `top` rows of `a` times the f32
// weights [rows, top]. A row whose weight is zero counts as zero.
#pragma once

#include "graph/graph.h"
#include "isa/footprint.h"

namespace headrace::ops {

Value deal(Graph& graph, Value choices, uint32_t experts, DealList list);

/// a [rows x top, cols] and f32 weights [rows, top].
Value combine(Graph& graph, Value a, Value weights, DType result);

}  // namespace headrace::ops
