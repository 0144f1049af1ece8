// Records the events that trace.h defines.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "isa/address.h"
#include "runtime/report.h"
#include "runtime/trace.h"

namespace headrace::cpu {

/// One unit's events in its latest steps. A unit runs only a few steps ahead of the latest to have closed.
struct alignas(64) UnitLog {
  struct Step {
    uint64_t number = 0;
    std::vector<TraceEvent> events;
    bool overflowed = false;
  };

  uint32_t capacity = 0;
  std::array<Step, 16> ring;
};

/// `logs` has kUnitsPerCore entries for each core.
inline StepTrace read_logs(std::span<const UnitLog> logs, uint64_t step) {
  StepTrace trace{.step = step};
  for (const UnitLog& log : logs) {
    const UnitLog::Step& kept = log.ring[step % log.ring.size()];
    trace.units.push_back(kept.number == step ? kept.events : std::vector<TraceEvent>());
    trace.truncated |= kept.number > step || (kept.number == step && kept.overflowed);
  }
  return trace;
}

/// Without a log, every call is one untaken branch.
class Tracer {
 public:
  Tracer() = default;
  Tracer(UnitLog& log, uint32_t unit) : log_(&log) {
    if (unit >= kFirstLoadUnit && unit < kFirstStoreUnit) stalls_for_ = WaitReason::kSlot;
    if (unit >= kFirstComputeUnit) stalls_for_ = WaitReason::kOperand;
  }

  void issue(uint64_t step, uint32_t pc) {
    if (log_ == nullptr) return;
    step_ = step;
    event_ = {.step = static_cast<uint32_t>(step), .pc = pc, .issue = now()};
  }

  void ready() {
    if (log_ == nullptr) return;
    event_.ready = now();
    event_.stalled = 0;
  }

  /// The clock is read only when a unit gives up its thread, and not for each tile.
  void suspend(WaitReason reason) {
    if (reason == stalls_for_) event_.stalled -= now();
  }
  void resume(WaitReason reason) {
    if (reason == stalls_for_) event_.stalled += now();
  }

  void finish(const Origin& origin, uint32_t entries) {
    if (log_ == nullptr) return;
    event_.finish = now();
    event_.plane = origin.plane;
    event_.row = origin.row;
    event_.col = origin.col;
    event_.entries = entries;

    UnitLog::Step& kept = log_->ring[step_ % log_->ring.size()];
    if (kept.number != step_) kept.events.clear();
    kept.number = step_;
    kept.overflowed = kept.events.size() == log_->capacity;
    if (!kept.overflowed) kept.events.push_back(event_);
  }

 private:
  static uint32_t now() {
    return static_cast<uint32_t>(std::chrono::steady_clock::now().time_since_epoch() /
                                 std::chrono::nanoseconds(1));
  }

  UnitLog* log_ = nullptr;
  std::optional<WaitReason> stalls_for_;
  uint64_t step_ = 0;
  TraceEvent event_;
};

}  // namespace headrace::cpu
