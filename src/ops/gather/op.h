#pragma once

#include "isa/operator.h"

namespace headrace::ops {

/// Row i is row indices[i] of `table`. Both are inputs of the graph; `indices` is i32 [rows, 1].
/// It is an indexed load, and so has no handler.
Value gather(Graph& graph, Value table, Value indices);

}  // namespace headrace::ops
