#pragma once

#include <vector>

#include "compiler/task.h"

namespace headrace::compiler {

/// A stream's tasks use the same arena, so a task's operands cannot load until the one before has stored its
/// results, and they then queue at the load units. This moves inputs and small results to bytes that the task
/// before leaves alone, so that they can load while it runs. Each task's largest operand stays where it is,
/// and the core loses no slot.
void hoist(const Graph& graph, const Homes& homes, const Machine& machine, std::vector<Task>& tasks);

}  // namespace headrace::compiler
