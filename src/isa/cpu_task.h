// The coroutine type of the CPU back end's units and of its handlers that wait for tiles.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace headrace::cpu {

/// A coroutine that starts when it is awaited, and dies with its Task, finished or not.
class [[nodiscard]] Task {
 public:
  struct Promise {
    std::coroutine_handle<> caller = std::noop_coroutine();

    struct ReturnToCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<Promise> task) const noexcept {
        return task.promise().caller;
      }
    };

    Task get_return_object() { return Task(std::coroutine_handle<Promise>::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    ReturnToCaller final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }  // a unit's failure is a record, never a throw
  };
  using promise_type = Promise;

  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  std::coroutine_handle<> handle() const { return handle_; }
  bool done() const { return !handle_ || handle_.done(); }

  /// An empty task is done. One that never has to wait is a plain call, so the stack stays flat without tail
  /// calls.
  bool await_ready() const {
    if (handle_) handle_.resume();
    return done();
  }
  void await_suspend(std::coroutine_handle<> caller) const { handle_.promise().caller = caller; }
  void await_resume() const {}

 private:
  explicit Task(std::coroutine_handle<Promise> handle) : handle_(handle) {}

  std::coroutine_handle<Promise> handle_;
};

}  // namespace headrace::cpu
