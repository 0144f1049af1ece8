// The policies.
#pragma once

#include <string>
#include <vector>

#include "compiler/events.h"
#include "compiler/refine.h"

namespace headrace::compiler {

/// A draft's tasks, each on its core or marked to be claimed, in the order of their issue.
struct Arrangement {
  explicit Arrangement(Draft given);

  Draft draft;
  std::vector<Task> tasks;
  Events events;
  double step_ns = 0;  // by the timetable
};

/// By the options' policy. `refined` is the best that the stages allow. Policies that are weighed against it
/// join `trials`. Throws InputError if the policy is not possible on its machine.
Arrangement arrange(const Graph& original, Draft refined, std::vector<Trial>& trials);

/// The policy and the shares, in words.
std::string describe(const Draft& draft);

}  // namespace headrace::compiler
