// Tasks, and the ways to start them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "headrace/async/detail/promise.h"

namespace headrace::async {

template <class T = void>
class LocalTask;

/// A coroutine, which starts when it is awaited or spawned. It is one thread of control, on one lane.
template <class T = void>
class [[nodiscard]] HEADRACE_RELOCATABLE Task {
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
  friend class LocalTask<T>;

  HEADRACE_ASYNC explicit Task(detail::Promise<T>* promise) : promise_(promise) {}

  detail::Promise<T>* promise_;
};

/// A task whose frame is in its executor's shared memory, while the kilobyte there has room. It is quicker to
/// resume. But it cannot be stolen, and no reference to its locals may reach a task that is spawned.
template <class T>
class [[nodiscard]] HEADRACE_RELOCATABLE LocalTask : public Task<T> {
 public:
  struct promise_type : detail::Promise<T> {  // NOLINT(readability-identifier-naming): the language's name
    HEADRACE_ASYNC static void* operator new(size_t bytes) noexcept {
      return detail::executor().allocate_local(bytes);
    }
    HEADRACE_ASYNC static void operator delete(void* frame, size_t bytes) {
      detail::executor().free_local(frame, bytes);
    }

    HEADRACE_ASYNC LocalTask get_return_object() {
      this->handle = std::coroutine_handle<promise_type>::from_promise(*this);
      return LocalTask(this);
    }
    HEADRACE_ASYNC static LocalTask get_return_object_on_allocation_failure() { return LocalTask(nullptr); }
  };

 private:
  HEADRACE_ASYNC explicit LocalTask(detail::Promise<T>* promise) : Task<T>(promise) {}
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
  return {.wait = {detail::WaitReason::kYield, site}};
}

/// Which executor runs this task, and how many the run has.
HEADRACE_ASYNC inline uint32_t executor_index() { return detail::executor().index(); }
HEADRACE_ASYNC inline uint32_t executor_count() { return detail::executor().count(); }

}  // namespace headrace::async
