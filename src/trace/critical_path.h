// The chain of waits that ends with the step's last event.
#pragma once

#include <cstdint>
#include <vector>

#include "trace/timeline.h"

namespace headrace::trace {

enum class HopKind : uint8_t {
  kCompute,   // a compute µop runs
  kStore,     // from its end until the store is written and signalled
  kFlight,    // from there until a load has the whole handoff, or sees the counter complete
  kOperand,   // from there until the compute µop has its operands
  kReuse,     // from a store until a load with `after` may overwrite the place
  kDispatch,  // fetching, allocating, and passing a µop to its unit
};

struct Hop {
  HopKind kind = HopKind::kDispatch;
  Interval time;
  const Span* from = nullptr;
  const Span* to = nullptr;  // the same span, for time within one µop
};

/// The hops are in order of time, do not overlap, and together cover the whole step.
std::vector<Hop> critical_path(const Timeline& timeline);

}  // namespace headrace::trace
