#include "trace/recording.h"

#include <algorithm>
#include <span>
#include <vector>

#include "isa/pool.h"

namespace headrace::trace {
namespace {

constexpr uint64_t kAssumedIterations = 64;
constexpr uint64_t kMaxEventsPerUnit = 1 << 16;
constexpr uint64_t kMaxEventsOfAllCores = 1 << 19;  // for each kind of unit

uint64_t count_events(std::span<const Uop> section) {
  std::vector<uint64_t> repeats{1};  // of each enclosing loop's body
  uint64_t events = 0;
  for (const Uop& uop : section) {
    if (uop.opcode == Opcode::kLoop) {
      const uint64_t iterations =
          std::max(uop.control.immediate, 0) + (uop.control.reg != 0 ? kAssumedIterations : 0);
      repeats.push_back(std::min(repeats.back() * iterations, kMaxEventsPerUnit));
    } else if (uop.opcode == Opcode::kEnd) {
      repeats.pop_back();
    } else if (uop.kind() != UopKind::kControl) {
      events += repeats.back();
    }
  }
  return events;
}

}  // namespace

uint32_t events_per_unit(const Program& program) {
  uint64_t most = 1;
  for (const CoreProgram& core : program.cores) {
    most = std::max(most, count_events(core.memory));
    for (const std::vector<Uop>& section : core.compute) most = std::max(most, count_events(section));
  }
  // A core may claim far more than its share.
  constexpr uint64_t kShares = 3, kLeastClaimed = 1024;
  uint64_t pooled = 0;
  for (const PooledTask& task : program.tasks)
    pooled += std::max(count_events(task.memory), count_events(task.compute[stream_of(task)]));
  most += std::min(pooled, std::max(kShares * pooled / program.cores.size(), kLeastClaimed));
  return static_cast<uint32_t>(
      std::min({most, kMaxEventsPerUnit, kMaxEventsOfAllCores / program.cores.size()}));
}

}  // namespace headrace::trace
