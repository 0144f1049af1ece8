// The cost model.
#pragma once

#include <cstdint>
#include <vector>

#include "compiler/options.h"
#include "compiler/tile.h"

namespace headrace::compiler {

/// A root's part of the critical path, in nanoseconds.
struct Link {
  uint32_t stage = 0;
  Value root{};
  double waiting = 0;    // on edges
  double computing = 0;  // in compute µops
  double starved = 0;    // for tiles
  double load = 0;       // its stage's compute µops, spread evenly over the workers

  double time() const { return waiting + computing + starved; }
};

struct Estimate {
  double step_ns = 0;
  bool prefetches = false;
  std::vector<Link> path;
};

/// Follows each worker through the stages. A strip starts an edge after its inputs are stored and its worker
/// is free. It ends no sooner than its µops take, nor than memory can deliver its stage's tiles; and memory
/// runs ahead of the workers only as far as the slots and the prefetch allow. Unless the options say whether
/// to prefetch, this is the better of both.
Estimate estimate(const Graph& graph, const Machine& machine, const std::vector<Stage>& stages,
                  const CompileOptions& options);

}  // namespace headrace::compiler
