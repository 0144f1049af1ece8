// The cost model.
#pragma once

#include <cstdint>
#include <vector>

#include "compiler/options.h"
#include "compiler/tile.h"

namespace headrace::compiler {

/// One root's part of the critical path, in nanoseconds.
struct Segment {
  uint32_t stage = 0;
  Value root{};
  double waiting = 0;    // on edges
  double computing = 0;  // in compute µops
  double starved = 0;    // waiting for tiles
  double mean_load = 0;  // its stage's compute time, divided by the number of workers

  double time() const { return waiting + computing + starved; }
};

struct Estimate {
  double step_ns = 0;
  bool prefetches = false;
  std::vector<Segment> path;
};

/// Simulates each worker through the stages. A strip starts when its worker is free and its inputs are
/// stored, plus the latency of loading them. It ends when its µops are done and memory has delivered its
/// stage's tiles. Memory runs ahead of the workers only as far as the slots and the prefetch distance allow.
/// Unless the options say whether to prefetch, both ways are estimated and the faster is returned.
Estimate estimate(const Graph& graph, const Machine& machine, const std::vector<Stage>& stages,
                  const CompileOptions& options);

}  // namespace headrace::compiler
