// An executor as a thread of the CPU: a warp of one lane.
#pragma once

#include <atomic>
#include <chrono>
#include <coroutine>
#include <cstdint>
#include <cstring>
#include <exception>
#include <thread>

#include "headrace/async/detail/backend.h"

/// Marks a task, and any function that one calls.
#define HEADRACE_ASYNC
#define HEADRACE_RELOCATABLE

namespace headrace::async::detail {

template <class T>
using Atomic = std::atomic_ref<T>;
constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kAcquire = std::memory_order_acquire;
constexpr auto kRelease = std::memory_order_release;

using Count = uint64_t;  // as the back end's dependencies have it

constexpr uint32_t kLanes = 1;
inline uint32_t lane() { return 0; }
inline void sync_lanes() {}
inline uint32_t from_lane(uint32_t /*lane*/, uint32_t value) { return value; }
inline uint32_t lanes_before_first(bool vote) { return vote ? 0 : kLanes; }

inline uint64_t now_ns() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}
inline void nap() { std::this_thread::yield(); }
using std::terminate;  // which prints the current exception

inline void* executor_storage() {
  alignas(16) thread_local std::byte storage[kExecutorBytes];
  return storage;
}

/// Bytes land only when they are asked for, so that a task which reads them too early fails here too.
class Transfer {
 public:
  void init() {}

  void load(void* to, const void* from, uint32_t bytes) {
    to_ = to;
    from_ = from;
    bytes_ = bytes;
  }

  void store(void* to, const void* from, uint32_t bytes) { load(to, from, bytes); }

  bool try_finish() {
    std::memcpy(to_, from_, bytes_);
    return true;
  }

 private:
  void* to_;
  const void* from_;
  uint32_t bytes_;
};

inline void fence_for_copies() {}

inline std::unique_ptr<Backend> open_backend() { return open_threads(); }

}  // namespace headrace::async::detail
