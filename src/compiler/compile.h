#pragma once

#include "graph/graph.h"
#include "isa/machine.h"
#include "isa/program.h"

namespace headrace {

struct CompileOptions {
  bool check = true;  // prove the program right before it is returned
};

/// A program with the graph's meaning. Its input and output tensors are the graph's, under the same
/// names. Throws InputError, naming the operator, if the graph cannot fit the machine; and
/// DeviceError, with the counterexample, if the checker refuses the result.
Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options = {});

}  // namespace headrace
