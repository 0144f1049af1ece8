#pragma once

#include "graph/graph.h"
#include "isa/machine.h"
#include "isa/program.h"

namespace headrace {

/// A program with the graph's meaning. Its input and output tensors are the graph's, under the same
/// names. Throws InputError, naming the operator, if the graph cannot fit the machine.
Program compile(const Graph& graph, const Machine& machine);

}  // namespace headrace
