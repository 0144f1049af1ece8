#pragma once

#include <vector>

#include "compiler/refine.h"

namespace headrace::compiler {

/// Lowered tasks that fit, for every strip. Each depends only on tasks of earlier stages, and comes after
/// them in the result. Tasks that give tiles go to the cluster with the least work in their stage so far,
/// neighbours together and the lowest rows first, since those are the longest if any are.
std::vector<Task> place(const Draft& draft);

}  // namespace headrace::compiler
