#pragma once

#include "compiler/plan.h"
#include "graph/graph.h"
#include "isa/machine.h"

namespace headrace::compiler {

/// Replaces each node by the decomposition that the plan picks, and lets an operator absorb its only consumer
/// unless the plan stores the result between them. This is the compiler's only algebra, and the checker
/// starts from its result. Throws InputError if no decomposition meets a node's constraint.
Graph rewrite(const Graph& graph, const Machine& machine, const Plan& plan);

}  // namespace headrace::compiler
