// What each unit did in one step, and when.
#pragma once

#include <cstdint>
#include <vector>

namespace headrace {

/// One µop on one unit. Control µops leave no event. Times are nanoseconds on a clock that all cores
/// share and that wraps, so only their differences mean anything.
///
/// | Unit    | issue       | ready                        | finish                           | stalled         |
/// |---------|-------------|------------------------------|----------------------------------|-----------------|
/// | control | fetched     | dispatched                   | its last entry is allocated      |                 |
/// | load    | taken       | its dependencies are met     | its last copy has been started,  | for slots       |
/// |         |             |                              | or its handoff is all there      |                 |
/// | store   | taken       | its result is there          | written and signalled            |                 |
/// | compute | fetched     | its operands have landed     | all its threads are done         | for tiles       |
struct alignas(8) TraceEvent {
  uint32_t step = 0;
  uint32_t pc = 0;
  uint32_t plane = 0, row = 0, col = 0;  // of a memory µop, with the registers applied
  uint32_t entries = 0;                  // of the queue, that it filled or took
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
