#pragma once

#include "compiler/plan.h"
#include "compiler/task.h"

namespace headrace::compiler {

/// Decides which results are fused, that is, recomputed in the arena by each task that needs them. Where the
/// plan leaves it open, a result is fused unless that repeats heavy work or moves it onto fewer cores. So
/// each consumer recomputes a cheap operator, and a heavy one takes in the pointwise operators after it. A
/// root loses its fusions if its smallest task would overflow the arena, or if it is tall and would take
/// slots from the tensor cores.
Homes fuse(const Graph& graph, const Machine& machine, const Plan& plan);

}  // namespace headrace::compiler
