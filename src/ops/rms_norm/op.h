// The µop: for each run of `group` columns in each row of x [rows, cols],
//   out = x / sqrt(mean(x * x) + eps) * weight,   with weight [1, group].
// Operands are bf16 or f32. `group` divides `cols`, and is a multiple of 8 unless it equals `cols`.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

/// The weight's width is the group: a whole row, or one head.
Value rms_norm(Graph& graph, Value x, Value weight, float eps, DType result);

}  // namespace headrace::ops
