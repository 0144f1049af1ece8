// What a core waits for before its first µop, since a launch may begin before the kernel ahead has ended.
#pragma once

#include <cstdint>

#include "ptx/grid.cuh"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

/// Called by the block's first kThreads. Waits for the previous kernel, which a programmatic launch may
/// overlap. Returns false if an earlier launch ended early, in which case this one must do nothing.
template <class Build, uint32_t kThreads>
__device__ __forceinline__ bool await_turn(const Launch& launch) {
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  const bool has_ended = ptx::named_sync_any<kThreads>(
      0, threadIdx.x == 0 && DeviceWord(launch.status->ending).load(cuda::memory_order_relaxed) != 0);
  if constexpr (Build::kWide) {
    AwaitCluster()();  // the other core's queues are initialised after this
    if (has_ended) AwaitCluster()();
  }
  return !has_ended;
}

}  // namespace headrace::gpu
