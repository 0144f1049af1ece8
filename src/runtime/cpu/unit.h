// A unit of a core: a coroutine, and what it waits for.
#pragma once

#include <coroutine>
#include <functional>
#include <utility>

#include "isa/cpu_task.h"
#include "runtime/cpu/tracer.h"
#include "runtime/report.h"

namespace headrace::cpu {

/// Whether the machine resolves what its rules leave open for speed, or to expose races.
enum class FuzzMode : uint8_t {
  kOff,  // a unit runs until it must wait, copies land at once, and tiles are read where they lie
  kOn,   // a unit stops at every wait, the driver lands copies, and whatever is undefined is NaN
};

/// A unit runs only inside advance(), so a driver that stops calling it has ended every wait and loop.
class Unit {
 public:
  /// The unit's code keeps `pc` and `step` up to date, and `seen` and `wanted` where they apply.
  UnitRecord record;
  Tracer tracer;

  void start(Task task, FuzzMode fuzz_mode) {
    task_ = std::move(task);
    fuzz_mode_ = fuzz_mode;
    park(task_.handle(), WaitReason::kNothing, [] { return true; });
  }

  bool done() const { return task_.done(); }

  /// Runs the unit to its next wait, and says whether it could run at all.
  bool advance() {
    if (done() || !ready_()) return false;
    tracer.resume(record.reason);
    record.reason = WaitReason::kNothing;
    waiter_.resume();
    return true;
  }

  /// Whether the unit cannot go on, for another reason than that it has nothing to do.
  bool is_blocked() const { return record.reason != WaitReason::kNothing && !ready_(); }

  /// The record for a stall report. A unit that could run but was not scheduled counts as not waiting.
  UnitRecord final_record() const {
    UnitRecord result = record;
    if (record.reason != WaitReason::kLoop && !is_blocked()) result.reason = WaitReason::kNothing;
    return result;
  }

  /// `co_await` it to wait until `ready()` holds. Once it does, it must go on holding.
  template <class Ready>
  auto until(WaitReason reason, Ready ready) {
    struct Wait : std::suspend_always {
      Unit* unit;
      WaitReason reason;
      Ready ready;

      bool await_ready() const { return unit->fuzz_mode_ == FuzzMode::kOff && ready(); }
      void await_suspend(std::coroutine_handle<> waiter) const {
        unit->park(waiter, reason, std::cref(ready));
      }
    };
    return Wait{{}, this, reason, ready};
  }

  /// `co_await` it to return control to the driver.
  auto yield(WaitReason reason) {
    struct Yield : std::suspend_always {
      Unit* unit;
      WaitReason reason;

      void await_suspend(std::coroutine_handle<> waiter) const {
        unit->park(waiter, reason, [] { return true; });
      }
    };
    return Yield{{}, this, reason};
  }

  /// For awaiters: has advance() resume `sleeper` once `ready()` holds.
  void park(std::coroutine_handle<> waiter, WaitReason reason, std::function<bool()> ready) {
    waiter_ = waiter;
    record.reason = reason;
    tracer.suspend(reason);
    ready_ = std::move(ready);
  }

 private:
  Task task_;
  FuzzMode fuzz_mode_ = FuzzMode::kOff;
  std::coroutine_handle<> waiter_;  // the task, or the innermost task that it awaits
  std::function<bool()> ready_;
};

}  // namespace headrace::cpu
