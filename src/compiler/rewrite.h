#pragma once

#include "compiler/plan.h"
#include "graph/graph.h"
#include "isa/machine.h"

namespace headrace::compiler {

/// Replaces each node by the decomposition that the plan picks from its operator's, and lets operators absorb
/// their only users unless the plan stores the result between them. This is the only algebra that the
/// compiler does, and the checker starts from its result. Throws InputError if no decomposition meets a
/// node's wish.
Graph rewrite(const Graph& graph, const Machine& machine, const Plan& plan);

}  // namespace headrace::compiler
