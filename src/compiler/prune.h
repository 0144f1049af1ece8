#pragma once

#include <vector>

#include "compiler/flows.h"

namespace headrace::compiler {

/// A load unit starts its loads in order. So this drops each `wait` and `after` that an earlier load on the
/// same unit has seen to. A wait that is long over still costs its unit a trip to L2.
void prune(const std::vector<Task>& tasks, std::vector<TaskCode>& codes);

}  // namespace headrace::compiler
