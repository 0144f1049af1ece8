// Runs cores on all of a device's threads, as fast as it can.
#include <atomic>
#include <vector>

#include "runtime/cpu/backoff.h"
#include "runtime/cpu/driver.h"

namespace headrace::cpu {
namespace {

/// Runs one launch. Each thread has its own cores, whose memory stays in its cache. A thread that has waited
/// for a while also runs the other cores, since their threads may have been descheduled.
class CoreScheduler {
 public:
  CoreScheduler(Globals& globals, Cores& cores, uint32_t threads, std::chrono::milliseconds deadline)
      : globals_(globals), cores_(cores), states_(cores.size()), threads_(threads), deadline_(deadline) {}

  void work(uint32_t thread) {
    if (thread >= cores_.size()) return;
    Backoff backoff;
    while (finished_ < cores_.size() && globals_.is_running()) {
      const bool everywhere = !backoff.is_spinning();
      bool moved = false;
      for (size_t core = everywhere ? 0 : thread; core < cores_.size(); core += everywhere ? 1 : threads_) {
        moved |= poll_core(cores_[core], states_[core]);
      }
      if (moved) {
        backoff = {};
      } else {
        backoff.pause();
      }
    }
  }

 private:
  struct alignas(64) CoreState {
    std::atomic<bool> taken = false;  // a lock on the core, which is never released once the core is done
    uint32_t polls = 0;
    Watchdog watchdog;
  };

  /// Gives each unit a chance to run, and says whether any did.
  bool poll_core(Core& core, CoreState& state) {
    constexpr uint32_t kPollsPerCheck = 32;
    if (state.taken.load(std::memory_order_relaxed) ||
        state.taken.exchange(true, std::memory_order_acquire)) {
      return false;
    }
    bool moved = false;
    for (uint32_t unit = 0; unit < kUnitsPerCore; ++unit) {
      if (!core.units[unit].advance()) continue;
      state.watchdog.has_moved(unit);
      moved = true;
    }
    if (++state.polls % kPollsPerCheck == 0) state.watchdog.check(core, deadline_);
    if (moved && core.done()) {
      ++finished_;
    } else {
      state.taken.store(false, std::memory_order_release);
    }
    return moved;
  }

  Globals& globals_;
  Cores& cores_;
  std::vector<CoreState> states_;
  uint32_t threads_;
  std::chrono::milliseconds deadline_;
  std::atomic<size_t> finished_ = 0;
};

class ThreadedDriver final : public Driver {
 public:
  FuzzMode fuzz_mode() const override { return FuzzMode::kOff; }

  void run(Globals& globals, Cores& cores, Workers& workers, std::chrono::milliseconds deadline) override {
    CoreScheduler scheduler(globals, cores, workers.size(), deadline);
    workers.parallel_for([&](uint32_t thread) { scheduler.work(thread); });
  }
};

}  // namespace

std::unique_ptr<Driver> make_threaded_driver() { return std::make_unique<ThreadedDriver>(); }

}  // namespace headrace::cpu
