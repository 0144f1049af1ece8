// The ways to run the machine: which unit goes next, and on which thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>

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

  virtual Temper temper() const = 0;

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
    const Clock::time_point now = Clock::now();
    for (uint32_t unit = 0; unit < kUnitsPerCore; ++unit) {
      if ((moved_ >> unit & 1) != 0) since_[unit] = now;
      const auto waited = std::chrono::floor<std::chrono::milliseconds>(now - since_[unit]);
      if (waited > deadline && core.units[unit].is_blocked()) core.globals.end(Ending::kDeadline);
    }
    moved_ = 0;
  }

 private:
  uint32_t moved_ = ~0U;
  std::array<Clock::time_point, kUnitsPerCore> since_;
};

}  // namespace headrace::cpu
