#pragma once

#include "compiler/task.h"

namespace headrace::compiler {

/// Fills in a task's µops from its root, region and stream. Each operand that lives in the arena is
/// computed once, ahead of its first use. Nothing is synchronised yet.
void lower(const Graph& graph, const Homes& homes, const Machine& machine, Task& task);

/// Whether a lowered task's operands fit the arena and the queue.
inline bool fits(const Task& task, const Machine& machine) {
  return task.arena_bytes <= arena_budget(machine, task.stream) && task.operands.size() <= kQueueEntries;
}

/// Throws InputError, naming the operator and what it needs.
[[noreturn]] void refuse_unfit(const Graph& graph, const Task& task, const Machine& machine);

/// The grain of a root, widened to suit the heavy operators that are fused into it and including their cost.
Grain fused_grain(const Graph& graph, const Homes& homes, Value root);

}  // namespace headrace::compiler
