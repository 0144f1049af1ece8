#pragma once

#include <vector>

#include "compiler/events.h"
#include "isa/program.h"

namespace headrace::compiler {

/// Keeping a tall result for every layer would take gigabytes. This pass lets the planes of such a scratch
/// tensor share memory, if the tasks' existing waits order all readers of a plane before the next's writers.
void overlay(const Graph& graph, const Events& events, const std::vector<Task>& tasks, Program& program);

}  // namespace headrace::compiler
