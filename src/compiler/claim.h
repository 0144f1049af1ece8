// Dynamic scheduling, as in "MPK: A Compiler and Runtime for Mega-Kernelizing Tensor Programs": cores claim
// the tasks whose time depends on data at run time. All other tasks stay where they were placed.
#pragma once

#include <vector>

#include "compiler/flows.h"
#include "compiler/refine.h"

namespace headrace::compiler {

/// Under the policy `ready`, marks the tasks that load picked tiles or pages, or that a schedule names.
void mark_claimed(const Candidate& candidate, std::vector<Task>& tasks);

/// Puts the marked tasks, which must be bound, into as few pools as their dependencies allow, and sorts all
/// tasks by pool. Within a pool, the job with the least work comes first. A root that cannot be claimed keeps
/// its cores; if a schedule asked to claim it, this throws InputError.
void form_pools(const Candidate& candidate, std::vector<Task>& tasks);

/// Moves the code of claimed tasks from `codes` to the program, and gives each core a `claim` for each pool.
void take_pools(const std::vector<Task>& tasks, uint32_t cores, std::vector<TaskCode>& codes,
                Program& program);

}  // namespace headrace::compiler
