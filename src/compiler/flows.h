#pragma once

#include <vector>

#include "compiler/task.h"

namespace headrace::compiler {

/// A task's final µops.
struct TaskCode {
  std::vector<Uop> memory, compute;
};

/// Joins each bound task's memory and compute µops through the queues, and deals its loads to flows.
/// Tiles that depend on nothing have a flow to themselves, so weights keep streaming while the task waits.
/// An operand loads after the previous task's last store, or if it is hoisted, after that of the task before.
std::vector<TaskCode> assign_flows(const std::vector<Task>& tasks, const Program& program);

}  // namespace headrace::compiler
