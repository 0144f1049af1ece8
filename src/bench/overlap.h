// Independent jobs under each policy, beside the same handlers in launches of their own.
#pragma once

#include <string>
#include <vector>

#include "bench/stopwatch.h"
#include "compiler/costs.h"

namespace headrace::bench {

/// One way to run a set of jobs.
struct Way {
  std::string name;     // "back to back", "two streams", or a policy
  std::string sharing;  // how the jobs ended up sharing the cores
  double us = 0;
  double predicted_us = 0;  // by the timetable; 0 if it has none
};

struct Contest {
  std::string name;
  std::vector<double> alone_us;  // of each job, if there are at most three
  std::vector<Way> ways;
};

/// From the start of a traced step until a short job's result is stored, and until the step ends.
struct Latency {
  std::string name;
  double short_us = 0, step_us = 0;
};

struct OverlapBench {
  std::vector<Contest> contests;
  std::vector<Latency> latencies;
  /// In a traced step of the first pair, the share of the cores' time in which both streams compute.
  double both_busy = 0;
  std::string trace;  // of that step, if it was asked for
};

/// Every launch is of one step. `second` is the same card opened again, and so another CUDA stream, or else
/// null.
OverlapBench bench_overlap(Stopwatch& stopwatch, Stopwatch* second, bool keeps_trace);

/// The contests by the timetable alone, on the machine that `costs` describes.
std::vector<Contest> simulate_overlap(const Costs& costs);

}  // namespace headrace::bench
