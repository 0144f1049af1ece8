// The µop: in each run of `head` columns of x [rows, cols], rotates the pair (i, i + head / 2) by the
// float32 product of positions[row] and frequencies[i]. x and out are bf16 or f32, positions is i32
// [rows, 1] and frequencies is f32 [1, head / 2]. `head` is a multiple of 16 that divides `cols`.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

Value rope(Graph& graph, Value x, Value positions, Value frequencies, DType result);

}  // namespace headrace::ops
