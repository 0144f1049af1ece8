#pragma once

#include <vector>

#include "compiler/options.h"
#include "compiler/task.h"

namespace headrace::compiler {

/// A task's final µops.
struct TaskCode {
  std::vector<Uop> memory, compute;
  uint32_t stage = 0, core = 0, stream = 0;
};

/// Connects each bound task's memory and compute µops through the queues, and assigns its loads to flows. A
/// *chain* is a set of loads that wait for the same thing, and it gets one flow. Tiles that wait for nothing
/// share flow 0 across tasks and streams, so weights keep arriving while a task waits. An operand loads after
/// the previous task's last store, or one task earlier if it is hoisted.
std::vector<TaskCode> assign_flows(const std::vector<Task>& tasks, const Program& program,
                                   const Machine& machine, const CompileOptions& options);

}  // namespace headrace::compiler
