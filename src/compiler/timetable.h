// A list simulation of placed tasks. The model in estimate.h is more exact about a decode step's memory
// traffic, but it cannot follow jobs that advance independently.
#pragma once

#include <vector>

#include "compiler/events.h"
#include "compiler/plan.h"

namespace headrace::compiler {

/// Assigns the tasks in order, each to the core whose stream is free first. Every layer starts from an idle
/// machine, so that all layers get the same placement and can become a loop.
void fill_queues(const Graph& graph, const Machine& machine, const Plan& plan, const Events& events,
                 std::vector<Task>& tasks);

/// Gives each task its times, and returns the step's. A task starts when its stream is free and its events
/// have fired. No root, and no step, ends sooner than memory can move its bytes.
double plan_times(const Graph& graph, const Machine& machine, const CompileOptions& options,
                  const Events& events, std::vector<Task>& tasks);

}  // namespace headrace::compiler
