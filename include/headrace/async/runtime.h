// The host's way to run tasks.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "headrace/async/detail/root.h"
#include "headrace/async/options.h"
#include "headrace/error.h"

namespace headrace::async {

/// Executors and their arena: on the current CUDA device if clang builds this file as CUDA, and otherwise on
/// the CPU. One thread at a time may use it.
class Runtime {
 public:
  /// Throws InputError if there is no such device, or an option is out of range.
  explicit Runtime(const Options& options = {}) : host_(detail::open_backend(), options) {}

  /// A copy for tasks to use, aligned to 128 bytes, which lasts as long as the runtime. On a GPU, tasks can
  /// just as well use any other device memory.
  template <class T>
  std::span<T> copy_in(const std::vector<T>& items) {
    static_assert(std::is_trivially_copyable_v<T>);
    void* const data = host_.backend().allocate(items.size() * sizeof(T));
    host_.backend().copy(data, items.data(), items.size() * sizeof(T));
    return {static_cast<T*>(data), items.size()};
  }

  template <class T>
  std::vector<T> copy_out(std::span<T> items) {
    std::vector<T> copy(items.size());
    host_.backend().copy(copy.data(), items.data(), items.size_bytes());
    return copy;
  }

  /// Runs `kTask(arguments...)`, and all that it spawns, in one launch, and returns its result.
  ///
  /// Throws DeviceError with a report if the arena is exhausted, a copy is refused or the deadline passes.
  /// The tasks are then dropped without running their destructors, and the runtime can be used again.
  template <auto kTask, class... Arguments>
  auto block_on(Arguments... arguments) {
    using Root = detail::Root<kTask>;
    Root root{{arguments...}};
    host_.run(detail::entry_of<Root>(), 1, root.bytes());
    return static_cast<Root::Result>(root.result);
  }

  /// Likewise, but every executor starts with a `kTask(arguments...)` of its own.
  template <auto kTask, class... Arguments>
  void block_on_each(Arguments... arguments) {
    using Root = detail::Root<kTask>;
    static_assert(std::is_void_v<typename Root::Result>, "the task of block_on_each has no result");
    Root root{{arguments...}};
    host_.run(detail::entry_of<Root>(), host_.options().executors, root.bytes());
  }

 private:
  template <auto kTask>
  friend class Program;

  detail::Host host_;
};

}  // namespace headrace::async
