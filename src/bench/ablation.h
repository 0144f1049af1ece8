// The experiments of "VDCores: Resource Decoupled Programming and Execution for Asynchronous GPUs", with one
// switch between each figure and the next. docs/internals/ablation.md describes them.
#pragma once

#include <string>
#include <vector>

#include "bench/stopwatch.h"
#include "models/config.h"

namespace headrace::bench {

struct Figure {
  std::string experiment, unit;
  std::string setting;
  double value = 0;
};

/// On random weights of the model's shapes. It leaves out what the device has no switch for.
std::vector<Figure> ablation(Stopwatch& stopwatch, const llm::Config& config);

}  // namespace headrace::bench
