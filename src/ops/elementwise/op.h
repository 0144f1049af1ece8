// Elementwise arithmetic in float32 on bf16 or f32 operands. A `b` of one row is repeated for each row.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

Value cast(Graph& graph, Value a, DType result);
Value add(Graph& graph, Value a, Value b, DType result);
Value mul(Graph& graph, Value a, Value b, DType result);
/// silu(gate) * up.
Value swiglu(Graph& graph, Value gate, Value up, DType result);

}  // namespace headrace::ops
