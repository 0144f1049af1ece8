// What a core waits for before its first µop. An early launch may begin before the kernel ahead has ended,
// and before all of its own cores have an SM.
#pragma once

#include <cstdint>

#include "ptx/grid.cuh"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

/// Another stream's kernel may hold an SM for as long as a collective waits for a peer, which is no stall of
/// ours. After this the core goes on regardless, so that its deadline ends in a report.
constexpr uint32_t kArrivalSeconds = 600;

/// For the whole block, first of all, so that the others have heard by the time that they ask.
__device__ __forceinline__ void announce_arrival(const Launch& launch) {
  if (launch.is_early && threadIdx.x == 0)
    DeviceWord(launch.status->arrivals).fetch_add(1, cuda::memory_order_relaxed);
  __syncwarp();
}

/// For one warp of each block.
__device__ __forceinline__ void meet_other_cores(const Launch& launch) {
  const auto seconds = [] { return static_cast<uint32_t>(cuda::ptx::get_sreg_globaltimer() >> 30); };
  const DeviceWord arrivals(launch.status->arrivals);
  const uint32_t end = seconds() + kArrivalSeconds;
#pragma unroll 1
  while (!ptx::all(reached(arrivals.load(cuda::memory_order_relaxed), launch.first_step * gridDim.x) ||
                   seconds() >= end)) {
  }
}

/// For the first kThreads of the block. Says whether the launch is to run: one that was queued behind one
/// that ended early does nothing.
template <class Build, uint32_t kThreads>
__device__ __forceinline__ bool await_turn(const Launch& launch, uint32_t warp) {
  if (!Build::kWide && launch.is_early && warp == 1) meet_other_cores(launch);
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  const bool has_ended = ptx::named_sync_any<kThreads>(
      0, threadIdx.x == 0 && DeviceWord(launch.status->ending).load(cuda::memory_order_relaxed) != 0);
  if constexpr (Build::kWide) {
    AwaitCluster()();  // whose queues are then ready
    if (has_ended) AwaitCluster()();
  }
  return !has_ended;
}

}  // namespace headrace::gpu
