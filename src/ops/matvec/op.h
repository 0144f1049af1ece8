// The µop: out [rows, cols] = x [rows, k] times the transpose of weights [cols, k], summed in float32.
// x and the weights are bf16, out is bf16 or f32, and rows <= kMatvecMaxRows.
//
// The weights arrive as matvec_tile(k, width) tiles: for each `block` of their rows (a multiple of 8), for
// each tile's width of columns, the block's tiles from the top. If `streamed`, x is not in the arena but
// comes ahead of each such column of tiles, as ceil(rows / 8) tiles of the same shape.
//
// A node with the attributes `from` and `k` is a partial sum, over that many columns from that one on.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

/// x [rows, k] and weights [n, k], both bf16, give [rows, n]. With more rows than a µop takes, the compiler
/// makes it a matmul.
Value matvec(Graph& graph, Value x, Value weights, DType result);

}  // namespace headrace::ops
