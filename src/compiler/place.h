#pragma once

#include <vector>

#include "compiler/refine.h"

namespace headrace::compiler {

/// Returns lowered tasks for every strip, in stage order, so that each follows the tasks that it depends on.
/// Neighbouring tensor-core tasks go together to the cluster with the least work in the stage. The last rows
/// go first, since in causal attention they take longest.
std::vector<Task> place(const Candidate& candidate);

}  // namespace headrace::compiler
