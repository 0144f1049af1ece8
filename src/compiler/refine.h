#pragma once

#include <string>
#include <vector>

#include "compiler/estimate.h"
#include "compiler/plan.h"

namespace headrace::compiler {

/// A candidate plan: what `rewrite`, `fuse` and `tile` make of it, and what that would cost.
struct Candidate {
  /// Throws InputError if the plan does not fit the machine.
  Candidate(const Graph& original, const Machine& given, Plan chosen);

  Machine machine;
  Plan plan;
  Graph graph;
  Homes homes;
  std::vector<Stage> stages;
  Estimate cost;  // as if the jobs went through the stages together
};

/// A change to the plan that was weighed.
struct Trial {
  std::string change;
  double gain_ns = 0;  // negative for a loss
  bool taken = false;
};

/// A greedy search from the default plan. It finds the stages whose part of the critical path is well above
/// their mean load, tries every other decomposition and result path there, and keeps what shortens the step.
/// It stops when no gain is more than marginal.
Candidate refine(const Graph& given, const Machine& machine, const CompileOptions& options,
                 std::vector<Trial>& trials);

}  // namespace headrace::compiler
