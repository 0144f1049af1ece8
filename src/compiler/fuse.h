#pragma once

#include "compiler/task.h"

namespace headrace::compiler {

/// Decides which results go through global memory, by one rule that knows no operator: a result stays
/// in the arena if that repeats no heavy work, and the task that it joins still fits. So a cheap
/// operator is recomputed by each consumer, and a heavy one takes in the pointwise operators after it.
/// Guarantees that every root's least piece fits, or throws InputError.
Homes fuse(const Graph& graph, const Machine& machine);

}  // namespace headrace::compiler
