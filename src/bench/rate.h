// Timing one operator.
#pragma once

#include <optional>
#include <string>

#include "bench/stopwatch.h"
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

}  // namespace headrace::bench
