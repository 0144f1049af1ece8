// Tasks that wait for, and feed, a running µop program. On a GPU, each kTask is a build of the interpreter.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "headrace/async/counter.h"
#include "headrace/async/runtime.h"

#ifdef __CUDACC__
#include "headrace/async/detail/interpreter.cuh"
#endif

namespace headrace::async {

/// A program with an executor on each of its cores, whose launches also run kTask. The runtime supplies their
/// arena, slots and deadline, and must outlive it.
template <auto kTask>
class Program {
 public:
  /// `text` is as in docs/programs.md, with one stream, and not wide. Throws InputError if it cannot run.
  Program(Runtime& runtime, std::string_view text) : host_(runtime.host_) {
#ifdef __CUDACC__
    loaded_ =
        detail::load_beside_warps(host_, text, detail::interpreter_of<Root>(), detail::handled_opcodes());
#else
    loaded_ = detail::load_beside_threads(host_, text, detail::entry_of<Root>());
#endif
  }

  /// An input or output, for tasks to use. It is zeroed at first, and its rows are padded to 128 bytes.
  template <class T>
  std::span<T> tensor(std::string_view name) const {
    const std::span<std::byte> bytes = loaded_->tensor(name);
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  /// A dependency's counter, for tasks to use. It is complete for step s at (s + 1) * signals. Steps are
  /// numbered across runs, and from zero again after one that fails.
  Counter* dependency(std::string_view name, uint32_t plane = 0) const {
    return static_cast<Counter*>(loaded_->counter(name, plane));
  }

  /// Runs `steps` steps and `kTask(arguments...)` in one launch, and returns the task's result. If either
  /// side fails, both end, and the DeviceError has the reports of both.
  template <class... Arguments>
  auto run(uint32_t steps, Arguments... arguments) {
    Root root{{arguments...}};
    host_.run(*loaded_, steps, root.bytes());
    return static_cast<Root::Result>(root.result);
  }

 private:
  using Root = detail::Root<kTask>;

  detail::Host& host_;
  std::unique_ptr<detail::Companion> loaded_;
};

}  // namespace headrace::async
