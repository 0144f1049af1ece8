// The ready set, as in "MPK: A Compiler and Runtime for Mega-Kernelizing Tensor
// Programs": tasks whose time depends on data are claimed on the device, and the rest stay where they were
// placed.
#pragma once

#include <vector>

#include "compiler/flows.h"
#include "compiler/refine.h"

namespace headrace::compiler {

/// Under the policy `ready`, marks the tasks that load picked tiles or pages, and those that a schedule
/// names.
void mark_claimed(const Draft& draft, std::vector<Task>& tasks);

/// Puts the bound tasks that are marked into as few pools as their dependencies allow, and sorts all by pool.
/// In a pool, the job with the least work comes first. A root that no pool can hold stays placed, or if a
/// schedule has named it, this throws InputError.
void form_pools(const Draft& draft, std::vector<Task>& tasks);

/// Moves the codes of claimed tasks into the program, and leaves each core a `claim` for each pool.
void take_pools(const std::vector<Task>& tasks, uint32_t cores, std::vector<TaskCode>& codes,
                Program& program);

}  // namespace headrace::compiler
