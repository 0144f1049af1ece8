// From a public graph to a checked program.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "compiler/costs.h"
#include "graph/graph.h"

namespace headrace::graph {

struct Lowered {
  headrace::Program program;
  std::string explanation;
  /// Inputs of the program that the graph lacks, each with the input whose array it also reads.
  std::map<std::string, std::string> aliases;
  std::set<std::string> states;  // the inputs that the program keeps itself
};

Lowered lower(const headrace::Graph& graph, const Machine& machine, const Costs& costs,
              std::string_view schedule, const std::function<void()>& check_interrupt);

}  // namespace headrace::graph
