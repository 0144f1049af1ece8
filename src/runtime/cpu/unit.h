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
enum class Temper : uint8_t {
  kEager,    // a unit runs until it must wait, copies land at once, and tiles are read where they lie
  kHostile,  // a unit stops at every wait, the driver lands copies, and whatever is undefined is NaN
};

/// A unit runs only inside advance(), so a driver that stops calling it has ended every wait and loop.
class Unit {
 public:
  /// The unit's code keeps `pc` and `step` up to date, and `seen` and `wanted` where they apply.
  UnitRecord record;
  Tracer tracer;

  void start(Task task, Temper temper) {
    task_ = std::move(task);
    temper_ = temper;
    park(task_.handle(), Obstacle::kNothing, [] { return true; });
  }

  bool done() const { return task_.done(); }

  /// Runs the unit to its next wait, and says whether it could run at all.
  bool advance() {
    if (done() || !ready_()) return false;
    tracer.resume(record.obstacle);
    record.obstacle = Obstacle::kNothing;
    sleeper_.resume();
    return true;
  }

  /// Whether the unit cannot go on, for another reason than that it has nothing to do.
  bool is_blocked() const { return record.obstacle != Obstacle::kNothing && !ready_(); }

  /// The record for a stall report. A unit that could run but was not scheduled counts as not waiting.
  UnitRecord final_record() const {
    UnitRecord result = record;
    if (record.obstacle != Obstacle::kLoop && !is_blocked()) result.obstacle = Obstacle::kNothing;
    return result;
  }

  /// `co_await` it to wait until `ready()` holds. Once it does, it must go on holding.
  template <class Ready>
  auto until(Obstacle obstacle, Ready ready) {
    struct Wait : std::suspend_always {
      Unit* unit;
      Obstacle obstacle;
      Ready ready;

      bool await_ready() const { return unit->temper_ == Temper::kEager && ready(); }
      void await_suspend(std::coroutine_handle<> sleeper) const {
        unit->park(sleeper, obstacle, std::cref(ready));
      }
    };
    return Wait{{}, this, obstacle, ready};
  }

  /// `co_await` it to return control to the driver.
  auto yield(Obstacle reason) {
    struct Turn : std::suspend_always {
      Unit* unit;
      Obstacle reason;

      void await_suspend(std::coroutine_handle<> sleeper) const {
        unit->park(sleeper, reason, [] { return true; });
      }
    };
    return Turn{{}, this, reason};
  }

  /// For awaiters: has advance() resume `sleeper` once `ready()` holds.
  void park(std::coroutine_handle<> sleeper, Obstacle obstacle, std::function<bool()> ready) {
    sleeper_ = sleeper;
    record.obstacle = obstacle;
    tracer.suspend(obstacle);
    ready_ = std::move(ready);
  }

 private:
  Task task_;
  Temper temper_ = Temper::kEager;
  std::coroutine_handle<> sleeper_;  // the task, or the innermost task that it awaits
  std::function<bool()> ready_;
};

}  // namespace headrace::cpu
