// A multicast writes to the same slot, and completes the same entry, in both cores of a cluster.
#pragma once

#include "check/step.h"

namespace headrace::check {

/// Proves that the queues of each cluster that multicasts match entry for entry, and pairs those loads. Each
/// then waits for a slot in both cores. Needs a step whose queues are balanced.
void match_clusters(Step& step);

}  // namespace headrace::check
