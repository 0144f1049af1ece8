// What each unit did in one step, and when.
#pragma once

#include <cstdint>
#include <vector>

namespace headrace {

/// One µop on one unit. Control µops leave no event. Times are nanoseconds on a clock that all cores
/// share and that wraps, so only their differences mean anything.
/// docs/tracing.md says what the times mean for each kind of unit.
struct alignas(8) TraceEvent {
  uint32_t step = 0;
  uint32_t pc = 0;
  uint32_t plane = 0, row = 0, col = 0;  // of a memory µop, with the registers applied
  uint32_t entries = 0;                  // the queue entries that it filled or took
  uint32_t issue = 0, ready = 0, finish = 0;
  uint32_t stalled = 0;  // the part of the time from ready to finish that it waited
};

struct StepTrace {
  uint64_t step = 0;
  /// kUnitsPerCore lists for each core, in the order of report.h. Empty if no step has closed.
  std::vector<std::vector<TraceEvent>> units;
  /// Whether some unit ran more µops than there was room for, and lost the last of them.
  bool truncated = false;
};

}  // namespace headrace
