#pragma once

#include <string>
#include <vector>

#include "bench/stopwatch.h"
#include "compiler/options.h"

namespace headrace::bench {

/// A decode step of a made-up model, with a plan that no cost can change.
struct Probe {
  std::string name;
  Workload work;
  Machine machine;
  CompileOptions options;
  double weight = 1;  // in the fit
  double measured_ns = 0;
};

/// Those that take under about 0.1 s a step at the costs of `guess`.
std::vector<Probe> probes_for(const Machine& machine, const Costs& guess);

/// Moves the rates and delays, and a few factors on µops and edges, until the probes are predicted as well as
/// they can be.
Costs fit_to_steps(Costs costs, const std::vector<Probe>& probes);

struct Calibration {
  std::string description;  // its comments give each probe's time and prediction
  double worst_error = 0;   // of those, as a share of the time
};

/// Traces of the probes give the costs of µops and edges, and their untraced times the rest.
Calibration calibrate(Stopwatch& stopwatch);

}  // namespace headrace::bench
