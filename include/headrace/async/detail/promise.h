// What the compiler calls in a task's life.
#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>
#include <variant>

#include "headrace/async/detail/executor.h"

namespace headrace::async::detail {

template <class T>
using Value = std::conditional_t<std::is_void_v<T>, std::monostate, T>;

/// A spawned task runs off its end, which frees it. Any other stays, with its result, for its parent.
struct Finish {
  Frame* parent;

  HEADRACE_ASYNC bool await_ready() const noexcept {
    if (parent == nullptr) executor().watch().count_finished();
    return parent == nullptr;
  }
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<> /*task*/) const noexcept {
    if (--parent->pending == 0) executor().go_on_with(*parent);
  }
  HEADRACE_ASYNC void await_resume() const noexcept {}
};

struct PromiseBase : Frame {
  HEADRACE_ASYNC static void* operator new(size_t bytes) noexcept { return executor().allocate(bytes); }
  HEADRACE_ASYNC static void operator delete(void* frame) { executor().free(frame); }

  HEADRACE_ASYNC std::suspend_always initial_suspend() const { return {}; }
  HEADRACE_ASYNC Finish final_suspend() const noexcept { return {parent}; }
  /// A GPU has no exceptions, so a task may let none out.
  HEADRACE_ASYNC void unhandled_exception() const { terminate(); }
};

template <class T>
struct Promise : PromiseBase {
  std::optional<T> result;

  HEADRACE_ASYNC void return_value(T value) { result.emplace(std::move(value)); }
  HEADRACE_ASYNC T take() { return std::move(*result); }
};

template <>
struct Promise<void> : PromiseBase {
  HEADRACE_ASYNC void return_void() const {}
  HEADRACE_ASYNC std::monostate take() const { return {}; }
};

/// Awaits one task, and owns it from then on. A null one was refused a frame: its parent is never resumed.
template <class T>
class Call {
 public:
  HEADRACE_ASYNC explicit Call(Promise<T>* callee) : callee_(callee) {}

  HEADRACE_ASYNC bool await_ready() const { return false; }

  template <class Caller>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Caller> task) {
    if (callee_ == nullptr) return;
    Frame& caller = task.promise();
    caller.callee = callee_;
    caller.pending = 1;
    callee_->parent = &caller;
    executor().go_on_with(*callee_);
  }

  HEADRACE_ASYNC T await_resume() {
    Value<T> result = callee_->take();
    callee_->parent->callee = nullptr;
    callee_->handle.destroy();
    if constexpr (!std::is_void_v<T>) return result;
  }

 private:
  Promise<T>* callee_;
};

/// The library's way into a Task.
struct Access {
  HEADRACE_ASYNC static auto*& promise(auto& task) { return task.promise_; }
};

}  // namespace headrace::async::detail
