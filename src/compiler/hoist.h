#pragma once

#include <vector>

#include "compiler/task.h"

namespace headrace::compiler {

/// A stream's tasks share one arena, so a task's operands cannot load until the previous task has stored its
/// results. This pass moves graph inputs and small results to bytes that the previous task does not use, so
/// that they load while it runs. Each task's largest operand stays where it is, and the core loses no slot.
void hoist(const Graph& graph, const Homes& homes, const Machine& machine, std::vector<Task>& tasks);

}  // namespace headrace::compiler
