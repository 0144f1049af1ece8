#pragma once

#include "runtime/cuda/driver.h"
#include "runtime/cuda/launch.h"

namespace headrace::gpu {

/// The memory in which the kernel keeps the events of its latest steps.
class TraceRing {
 public:
  TraceRing(Card& card, uint32_t cores, uint32_t events_per_unit);

  void attach(Launch& launch) const;
  void clear() const { memory_.fill(0xFF); }

  /// Waits for the queued launches. `step` is the latest one to have closed.
  StepTrace read(uint64_t step) const;

 private:
  size_t step_events() const { return size_t{units_} * (events_per_unit_ + 1); }

  Card& card_;
  uint32_t units_, events_per_unit_;
  Allocation memory_;
};

}  // namespace headrace::gpu
