// Tasks, and the ways to start them.
#pragma once

#include <cstdint>
#include <utility>

#include "headrace/async/detail/promise.h"

namespace headrace::async {

/// A coroutine, which starts when it is awaited or spawned. It is one thread of control, on one lane.
template <class T = void>
class [[nodiscard]] Task {
 public:
  struct promise_type : detail::Promise<T> {  // NOLINT(readability-identifier-naming): the language's name
    HEADRACE_ASYNC Task get_return_object() {
      this->handle = std::coroutine_handle<promise_type>::from_promise(*this);
      return Task(this);
    }
    HEADRACE_ASYNC static Task get_return_object_on_allocation_failure() { return Task(nullptr); }
  };

  HEADRACE_ASYNC Task(Task&& other) noexcept : promise_(std::exchange(other.promise_, nullptr)) {}

  HEADRACE_ASYNC ~Task() {
    if (promise_ != nullptr) detail::executor().destroy(*promise_);
  }

  HEADRACE_ASYNC detail::Call<T> operator co_await() && {
    return detail::Call<T>(std::exchange(promise_, nullptr));
  }

 private:
  friend detail::Access;

  HEADRACE_ASYNC explicit Task(detail::Promise<T>* promise) : promise_(promise) {}

  detail::Promise<T>* promise_;
};

/// Lets a task run by itself. Until it starts, any idle executor may steal it, on this SM or another. It sees
/// all that its spawner wrote before, and the run lasts until it has finished.
HEADRACE_ASYNC inline void spawn(Task<> task) {
  if (detail::Frame* const frame = std::exchange(detail::Access::promise(task), nullptr))
    detail::executor().spawn(*frame);
}

namespace detail {

struct [[nodiscard]] Yield : std::suspend_always {
  Wait wait;

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    executor().enqueue(task.promise(), &wait);
  }
};

}  // namespace detail

/// Awaiting it gives this executor's other tasks a turn.
HEADRACE_ASYNC inline detail::Yield yield(detail::Site site = detail::Site::current()) {
  return {.wait = {detail::Obstacle::kTurn, site}};
}

/// Which executor runs this task, and how many the run has.
HEADRACE_ASYNC inline uint32_t executor_index() { return detail::executor().index(); }
HEADRACE_ASYNC inline uint32_t executor_count() { return detail::executor().count(); }

}  // namespace headrace::async
