#pragma once

#include <vector>

#include "compiler/events.h"
#include "compiler/options.h"

namespace headrace::compiler {

/// Gives every stored result a plane of a tensor, and orders its readers after its writers by a handoff or a
/// counter, whichever costs less. A plane is written once a step, so no write waits for a read. Results of
/// one name and shape take consecutive planes of one tensor, which lets the layers become a loop.
/// Declares the tensors and dependencies in `program`, and writes their ids into the tasks' µops.
void bind(const Graph& graph, const Events& events, const CompileOptions& options, std::vector<Task>& tasks,
          Program& program);

}  // namespace headrace::compiler
