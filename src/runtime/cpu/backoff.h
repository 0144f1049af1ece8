#pragma once

#include <hwy/cache_control.h>

#include <chrono>
#include <thread>

namespace headrace::cpu {

/// Paces a thread that polls for another's work. Most waits are over in microseconds, so it spins at
/// first. A longer one means that the other thread may need this processor, so it yields, and then sleeps.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  void pause() {
    const Clock::time_point now = Clock::now();
    if (start_ == Clock::time_point{}) start_ = now;
    waited_ = now - start_;
    if (is_spinning()) {
      hwy::Pause();
    } else if (is_awake()) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  bool is_spinning() const { return waited_ < std::chrono::microseconds(30); }
  bool is_awake() const { return waited_ < std::chrono::microseconds(1000); }

 private:
  Clock::time_point start_;
  Clock::duration waited_{};
};

}  // namespace headrace::cpu
