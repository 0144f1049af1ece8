// How a run's first task gets from the host to an executor, and its result back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "headrace/async/task.h"

namespace headrace::async::detail {

template <auto kTask, class Signature = decltype(kTask)>
struct Root;

template <auto kTask, class T, class... Parameters>
struct Root<kTask, Task<T> (*)(Parameters...)> {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...) && std::is_trivially_copyable_v<Value<T>>,
                "a root task's parameters and result are copied as bytes, so none may be a reference");
  using Result = T;

  std::tuple<Parameters...> arguments;
  Value<T> result{};

  std::span<std::byte> bytes() {
    static_assert(sizeof(Root) <= Host::kCallBytes, "pass large arguments and results by pointer");
    return {reinterpret_cast<std::byte*>(this), sizeof(Root)};
  }

  HEADRACE_ASYNC Task<> start() { return start(this, std::index_sequence_for<Parameters...>()); }

 private:
  template <size_t... kIndices>
  HEADRACE_ASYNC static Task<> start(Root* root, std::index_sequence<kIndices...> /*indices*/) {
    if constexpr (std::is_void_v<T>) {
      return kTask(std::get<kIndices>(root->arguments)...);
    } else {
      return keep(kTask(std::get<kIndices>(root->arguments)...), &root->result);
    }
  }

  HEADRACE_ASYNC static Task<> keep(Task<T> task, Value<T>* result) { *result = co_await std::move(task); }
};

/// The whole life of an executor, for all its lanes.
template <class Root, class Abandoned>
HEADRACE_ASYNC void execute(const Plan& plan, uint32_t index, std::byte* slots, Abandoned is_abandoned) {
  static_assert(sizeof(Executor) <= kExecutorBytes);
  if (lane() == 0) {
    Executor& self = *new (executor_storage()) Executor(plan, index, slots);
    if (index < plan.roots) {
      Task<> task = static_cast<Root*>(plan.call)->start();
      if (Frame* const frame = std::exchange(Access::promise(task), nullptr)) self.go_on_with(*frame);
    }
  }
  sync_lanes();
  executor().run(is_abandoned);
}

#ifdef __CUDACC__

template <class Root>
__global__ void __launch_bounds__(kMaxWarps* kLanes, 1) executors(const __grid_constant__ Plan plan) {
  const uint32_t warp = from_lane(0, threadIdx.x / kLanes), index = blockIdx.x * (blockDim.x / kLanes) + warp;
  if (index >= plan.executors) return;
  execute<Root>(plan, index, block_memory + warp * plan.slots * plan.slot_bytes, [] { return false; });
}

#else

template <class Root>
void executors(const Plan& plan, uint32_t index, std::byte* slots) {
  execute<Root>(plan, index, slots, [] { return false; });
}

#endif

template <class Root>
Entry entry_of() {
  return reinterpret_cast<Entry>(&executors<Root>);
}

}  // namespace headrace::async::detail
