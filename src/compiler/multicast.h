#pragma once

#include <vector>

#include "compiler/flows.h"
#include "compiler/plan.h"

namespace headrace::compiler {

/// Where the cores of a cluster have queues that match load for load, a woven load that both make becomes one
/// multicast. Throws InputError if the plan asks for that of a root which gets none.
void multicast(const Graph& graph, const Machine& machine, const Plan& plan, const std::vector<Task>& tasks,
               std::vector<TaskCode>& codes, Program& program);

}  // namespace headrace::compiler
