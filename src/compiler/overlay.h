#pragma once

#include <vector>

#include "compiler/events.h"
#include "isa/program.h"

namespace headrace::compiler {

/// A tall result for each layer would take gigabytes. This overlays the planes of each such scratch tensor,
/// if the counters that the bound tasks wait for put all readers of a plane before the writers of the next.
void overlay(const Graph& graph, const Events& events, const std::vector<Task>& tasks, Program& program);

}  // namespace headrace::compiler
