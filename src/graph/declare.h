#pragma once

#include "graph/graph.h"
#include "isa/program.h"

namespace headrace {

/// Writes the graph's nodes and preconditions into a program whose first tensors are the graph's.
void declare_meaning(const Graph& graph, Program& program);

}  // namespace headrace
