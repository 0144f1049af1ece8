// The scheduling policies, which decide how independent jobs share the cores.
#pragma once

#include <string>
#include <vector>

#include "compiler/events.h"
#include "compiler/refine.h"

namespace headrace::compiler {

/// A candidate plan and its tasks in issue order. Each task has a core, or is claimed at run time.
struct Arrangement {
  explicit Arrangement(Candidate given);

  Candidate candidate;
  std::vector<Task> tasks;
  Events events;
  double step_ns = 0;  // as the timetable predicts it
};

/// Applies the options' policy to `refined`, the best candidate under `stages`, and adds the policies that it
/// compared to `trials`. Throws InputError if the policy is not possible on the machine.
Arrangement arrange(const Graph& original, Candidate refined, std::vector<Trial>& trials);

/// Names the policy and the number of cores in each partition.
std::string describe(const Candidate& candidate);

}  // namespace headrace::compiler
