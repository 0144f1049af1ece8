// Timing a workload under a schedule, and the search for a fast one, after "PipeThreader: Software-Defined
// Pipelining for Efficient DNN Execution".
#pragma once

#include <optional>
#include <string>

#include "bench/stopwatch.h"
#include "compiler/costs.h"
#include "compiler/schedule.h"

namespace headrace::bench {

struct Rate {
  double ms = 0, tflops = 0;
  bool is_tuned = false;
  std::string trace;
};

/// Runs steps back to back until a card has settled at its power limit, and then times some. Without a
/// `schedule`, it takes the one that `headrace tune` has kept for the workload's shape, if there is one.
Rate measure_rate(Stopwatch& stopwatch, const Workload& work, const std::optional<Schedule>& schedule,
                  bool traced);

struct Tuning {
  std::string schedule;  // a whole file
  double untuned_ns = 0, tuned_ns = 0;
  uint32_t weighed = 0, timed = 0;  // schedules, by the cost model and by the device
};

/// For the matmuls that share an input, in turn: the cost model keeps the best few shapes of tile and cuts
/// along K, and the device times those at each depth, order, number of cores and way of sharing copies.
/// Throws InputError if the graph has no matmul for the tensor cores.
Tuning tune(Stopwatch& stopwatch, const Workload& work, const Costs& costs);

}  // namespace headrace::bench
