// The ways to run the machine: which unit goes next, and on which thread.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <utility>

#include "runtime/cpu/core.h"
#include "runtime/cpu/workers.h"

namespace headrace::cpu {

using Cores = std::deque<Core>;

class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  virtual FuzzMode fuzz_mode() const = 0;

  /// Runs a launch until every core is done or `globals` has an ending. It is called from a job of `workers`.
  virtual void run(Globals& globals, Cores& cores, Workers& workers, std::chrono::milliseconds deadline) = 0;
};

std::unique_ptr<Driver> make_threaded_driver();
std::unique_ptr<Driver> make_adversarial_driver(uint64_t seed);

/// Ends the launch if a unit of one core waits too long for one thing. Units never read the clock: the
/// driver says when one has moved, and calls check() every so often.
class Watchdog {
 public:
  using Clock = std::chrono::steady_clock;

  void has_moved(uint32_t unit) { moved_ |= 1U << unit; }

  void check(Core& core, std::chrono::milliseconds deadline) {
    // A long gap between checks means that the process was stopped, as by Ctrl-Z, and not that it stalled.
    constexpr Clock::duration kLongestGap = std::chrono::milliseconds(250);
    const Clock::time_point now = Clock::now();
    const Clock::duration gap = std::min(now - std::exchange(checked_, now), kLongestGap);
    for (uint32_t unit = 0; unit < kUnitsPerCore; ++unit) {
      waited_[unit] = (moved_ >> unit & 1) != 0 ? Clock::duration{} : waited_[unit] + gap;
      const bool overdue = std::chrono::floor<std::chrono::milliseconds>(waited_[unit]) > deadline;
      if (overdue && core.units[unit].is_blocked()) core.globals.end(Ending::kDeadline);
    }
    moved_ = 0;
  }

 private:
  uint32_t moved_ = ~0U;  // since the last check, one bit for each unit
  Clock::time_point checked_;
  std::array<Clock::duration, kUnitsPerCore> waited_{};
};

}  // namespace headrace::cpu
