// Runs the abstract machine through one interleaving of a step, which stands for all of them.
//
// Nothing that a unit waits for is ever taken back, or taken by another: each queue has one reader, and one
// unit allocates, in program order. So if one interleaving reaches the end, every one does. The clocks
// advance only along waits that every interleaving has, so two accesses that they do not order are a race,
// whichever came first here. Room in a queue or a slot can cause a deadlock, but is never taken as order.
#pragma once

#include "check/step.h"

namespace headrace::check {

/// Needs a balanced step.
void run_schedule(Step& step);

}  // namespace headrace::check
