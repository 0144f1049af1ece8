// The search for a fast schedule, after "PipeThreader: Software-Defined Pipelining for Efficient DNN
// Execution".
#pragma once

#include <string>
#include <vector>

#include "bench/stopwatch.h"
#include "compiler/costs.h"

namespace headrace::bench {

struct Tuning {
  std::string schedule;  // a whole file
  double untuned_ns = 0, tuned_ns = 0;
  uint32_t weighed = 0, timed = 0;  // schedules, by the cost model and by the device
};

/// For the products that share an input, in turn: the cost model keeps the best few shapes of tile and cuts
/// along K, and the device times those at each depth, order, number of cores and way of sharing copies.
/// Throws InputError if the graph has no product for the tensor cores.
Tuning tune(Stopwatch& stopwatch, const Workload& work, const Costs& costs);

}  // namespace headrace::bench
