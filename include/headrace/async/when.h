// Awaiting several tasks. They take turns on their parent's executor, in order, and may share its slots.
#pragma once

#include <concepts>
#include <cstdint>
#include <tuple>
#include <utility>

#include "headrace/async/task.h"

namespace headrace::async {
namespace detail {

/// Starts tasks, and resumes their parent as soon as `needed` of them have finished.
template <uint32_t kCount>
struct Join : std::suspend_always {
  uint32_t needed;
  Frame* children[kCount];

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    task.promise().pending = needed;
    for (Frame* const child : children) {
      if (child == nullptr) return;  // it was refused a frame, so the run has ended
      child->parent = &task.promise();
      executor().enqueue(*child, nullptr);
    }
  }
};

template <class... T>
HEADRACE_ASYNC Join<sizeof...(T)> join(uint32_t needed, Task<T>&... tasks) {
  return {.needed = needed, .children = {Access::promise(tasks)...}};
}

}  // namespace detail

/// The results of all the tasks. One that has none gives a std::monostate.
template <class... T>
  requires(sizeof...(T) > 0)
HEADRACE_ASYNC Task<std::tuple<detail::Value<T>...>> when_all(Task<T>... tasks) {
  co_await detail::join(sizeof...(T), tasks...);
  co_return std::tuple<detail::Value<T>...>(detail::Access::promise(tasks)->take()...);
}

template <class T>
struct Winner {
  uint32_t index;
  detail::Value<T> value;
};

/// The first of the tasks to finish. The others are destroyed where they wait, and have taken nothing from a
/// channel that they waited for. What they spawned goes on.
template <class T, std::same_as<T>... Others>
HEADRACE_ASYNC Task<Winner<T>> when_any(Task<T> first, Task<Others>... others) {
  co_await detail::join(1, first, others...);
  // The losers must go now. As parameters, they would run on until this task's own parent is done with it.
  Task<T> tasks[] = {std::move(first), std::move(others)...};
  uint32_t index = 0;
  while (!detail::Access::promise(tasks[index])->handle.done()) index += 1;
  co_return Winner<T>{index, detail::Access::promise(tasks[index])->take()};
}

}  // namespace headrace::async
