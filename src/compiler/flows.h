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

/// Joins each bound task's memory and compute µops through the queues, and gives its chains their flows. A
/// *chain* is the loads that wait for the same thing. Tiles that wait for nothing are one chain through the
/// whole step, so weights keep streaming while a task waits. Two streams share no other flow.
/// An operand loads after the previous task's last store, or if it is hoisted, after that of the task before.
std::vector<TaskCode> assign_flows(const std::vector<Task>& tasks, const Program& program,
                                   const Machine& machine, const CompileOptions& options);

}  // namespace headrace::compiler
