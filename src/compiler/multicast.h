#pragma once

#include <vector>

#include "compiler/flows.h"
#include "compiler/plan.h"

namespace headrace::compiler {

/// If the two cores of a cluster have queues that match load for load, turns each woven load that both make
/// into one multicast. Throws InputError if the plan demands a multicast for a root that gets none.
void multicast(const Graph& graph, const Machine& machine, const Plan& plan, const std::vector<Task>& tasks,
               std::vector<TaskCode>& codes, Program& program);

}  // namespace headrace::compiler
