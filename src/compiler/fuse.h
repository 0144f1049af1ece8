#pragma once

#include "compiler/plan.h"
#include "compiler/task.h"

namespace headrace::compiler {

/// Gives each result the path that the plan asks for. Where the plan leaves it open, one rule that knows no
/// operator decides: a result stays in the arena if that neither repeats heavy work nor crowds it onto fewer
/// cores. So a cheap operator is recomputed by each consumer, and a heavy one takes in the pointwise
/// operators after it. A root whose least piece would not fit the arena, or if it is tall would cost the
/// tensor cores their slots, loses its fusions.
Homes fuse(const Graph& graph, const Machine& machine, const Plan& plan);

}  // namespace headrace::compiler
