// out [rows, cols] = exp(a) over its sum in each row, computed from the row's largest. A row with a NaN, with
// +infinity or with nothing but -infinity is all NaN.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

Value softmax(Graph& graph, Value a, DType result);

}  // namespace headrace::ops
