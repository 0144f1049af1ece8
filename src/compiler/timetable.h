// When placed tasks would run. The stage model in estimate.h knows more about a decode step's memory, but it
// cannot follow jobs that go at their own pace.
#pragma once

#include <span>
#include <vector>

#include "compiler/events.h"
#include "compiler/plan.h"

namespace headrace::compiler {

/// Deals the tasks to the queues in order, and so wave by wave: each goes to the core whose stream is free
/// first. A layer is dealt as if the machine were idle, so that all layers get the same places and can become
/// a loop.
void fill_queues(const Graph& graph, const Machine& machine, const Plan& plan, const Events& events,
                 std::vector<Task>& tasks);

/// Gives each task its times, and returns the step's. A task starts when its stream is free and its events
/// have fired. No root, and no step, ends sooner than memory can move its bytes.
double plan_times(const Graph& graph, const Machine& machine, const CompileOptions& options,
                  const Events& events, std::vector<Task>& tasks);

}  // namespace headrace::compiler
