// Data parallelism within a task.
#pragma once

#include <cstdint>

#include "headrace/async/detail/executor.h"

namespace headrace::async {
namespace detail {

/// Has every lane call `work()`, and then goes straight on.
template <class Work>
class [[nodiscard]] OnLanes : LaneWork {
 public:
  HEADRACE_ASYNC explicit OnLanes(Work work) : LaneWork{&run_copy}, work_(work) {}

  HEADRACE_ASYNC bool await_ready() const { return false; }

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    executor().call_lanes(task.promise(), *this);
  }

  HEADRACE_ASYNC void await_resume() const {}

 private:
  /// The copy stays in registers. The frame would be read again after every store.
  HEADRACE_ASYNC static void run_copy(const LaneWork& self) {
    const Work work = static_cast<const OnLanes&>(self).work_;
    work();
  }

  Work work_;
};

}  // namespace detail

/// Awaiting it calls `body(i)` for each i below `count`, on lane i mod 32 of the executor's warp. The body is
/// plain device code, and may use nothing of this library.
template <class Body>
HEADRACE_ASYNC auto for_each(uint32_t count, Body body) {
  return detail::OnLanes([count, body] {
    for (uint32_t i = detail::lane(); i < count; i += detail::kLanes) body(i);
  });
}

}  // namespace headrace::async
