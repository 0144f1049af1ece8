#pragma once

#include <span>
#include <string>

#include "graph/graph.h"

namespace headrace {

struct NamedGraph {
  std::string name;
  Graph graph;
};

/// One graph that does the work of several independent ones, so that the compiler can schedule them together.
/// A node `c` of the graph `a` becomes `a.c`. Tensors of one name are one buffer, so this throws InputError
/// if a graph writes one that another uses.
Graph together(std::span<const NamedGraph> graphs);

}  // namespace headrace
