#pragma once

#include <vector>

#include "compiler/events.h"
#include "compiler/options.h"

namespace headrace::compiler {

/// Gives every stored result a plane of a tensor, and orders its readers after its writers: by an in-data
/// handoff or by a counter, whichever costs less. A plane is written once a step, so no write has
/// to wait for a read. Like results share a tensor in the graph's order, which lets layers become a loop.
/// Declares the tensors and dependencies in `program`, and writes their ids into the tasks' µops.
void bind(const Graph& graph, const Events& events, const CompileOptions& options, std::vector<Task>& tasks,
          Program& program);

}  // namespace headrace::compiler
