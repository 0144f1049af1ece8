// The sequential evaluator: the meaning of a graph, against which programs are tested.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace headrace {

/// Tensors by name: all copies and planes, dense, with elements as in Matrix.
using HostTensors = std::map<std::string, std::vector<float>>;

/// Runs one step in float32, rounding each node's result to its type. It adds the outputs that
/// `tensors` lacks, and throws InputError if an input is missing or has the wrong size.
void evaluate(const Graph& graph, HostTensors& tensors, uint64_t step);

}  // namespace headrace
