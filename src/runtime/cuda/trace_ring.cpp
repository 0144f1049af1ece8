#include "runtime/cuda/trace_ring.h"

#include <algorithm>
#include <vector>

namespace headrace::gpu {

TraceRing::TraceRing(Card& card, uint32_t cores, uint32_t events_per_unit)
    : card_(card),
      units_(cores * kUnitsPerCore),
      events_per_unit_(events_per_unit),
      memory_(card, kTracedSteps * step_events() * sizeof(TraceEvent), Residence::kDevice) {
  clear();
}

void TraceRing::attach(Launch& launch) const {
  launch.trace = memory_.get<TraceEvent>();
  launch.trace_events = events_per_unit_;
}

StepTrace TraceRing::read(uint64_t step) const {
  std::vector<TraceEvent> events(step_events());
  check(cudaMemcpyAsync(events.data(), memory_.get<TraceEvent>() + step % kTracedSteps * events.size(),
                        events.size() * sizeof(TraceEvent), cudaMemcpyDeviceToHost, card_.stream()),
        "to read a trace");
  card_.synchronize();

  StepTrace trace{.step = step};
  const auto in_step = [&](const TraceEvent& event) { return event.step == static_cast<uint32_t>(step); };
  for (auto first = events.begin(); first != events.end(); first += events_per_unit_ + 1) {
    const auto overflow = first + events_per_unit_;
    trace.units.emplace_back(first, std::find_if_not(first, overflow, in_step));
    trace.truncated |= in_step(*overflow);
  }
  return trace;
}

}  // namespace headrace::gpu
