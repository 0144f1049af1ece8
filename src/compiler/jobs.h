#pragma once

#include "compiler/task.h"

namespace headrace::compiler {

/// The parts of a graph that have no computed value in common, numbered in the order of their first nodes.
struct Jobs {
  Jobs(const Graph& graph, const Homes& homes);

  uint32_t count = 0;
  PerNode<uint32_t> numbers;
};

}  // namespace headrace::compiler
