#pragma once

#include <cstdint>
#include <vector>

#include "compiler/flows.h"

namespace headrace::compiler {

/// How many waits of each kind a step had, and how many of them were dropped.
struct Pruned {
  uint32_t counters = 0, counters_by_order = 0, counters_by_transitivity = 0;
  uint32_t places = 0, places_by_order = 0;
};

/// A wait that is long over still costs its unit a trip to L2. This drops each `wait` and `after` that an
/// earlier load on the same unit has made, and each `wait` that follows from others: a counter is complete
/// once any store is known to be done whose task came after a wait for it, on whichever core.
Pruned prune(const std::vector<Task>& tasks, const Program& program, std::vector<TaskCode>& codes);

}  // namespace headrace::compiler
