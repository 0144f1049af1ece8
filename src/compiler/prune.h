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

/// A satisfied wait still costs its unit a trip to L2. This pass drops each `wait` and `after` that an
/// earlier load on the same unit has made. It also drops waits that follow by transitivity: if a task waited
/// for counter A before it signalled counter B, then whoever has seen B complete need not wait for A.
Pruned prune(const std::vector<Task>& tasks, const Program& program, std::vector<TaskCode>& codes);

}  // namespace headrace::compiler
