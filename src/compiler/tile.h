#pragma once

#include <vector>

#include "compiler/task.h"

namespace headrace::compiler {

/// Cuts each root into lowered tasks that fit, and places them. Roots at the same depth of the graph
/// share the machine in proportion to the bytes that they read.
/// A task depends only on earlier ones in the result. Every core runs its tasks in that order, so the
/// earliest unfinished task can always go on, and there is no deadlock.
std::vector<Task> tile(const Graph& graph, const Homes& homes, const Machine& machine);

}  // namespace headrace::compiler
