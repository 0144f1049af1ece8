// The persistent kernel: a block is one core, and each of its warps takes up one role.
#pragma once

#include <cstdint>

#include "ptx/registers.cuh"
#include "runtime/cuda/compute_stream.cuh"
#include "runtime/cuda/control_unit.cuh"
#include "runtime/cuda/load_unit.cuh"
#include "runtime/cuda/store_unit.cuh"

namespace headrace::gpu {

/// Copies tables into the core's cache while there is room. The rest are used where they are.
class CacheFiller {
 public:
  template <class T>
  __device__ const T* add(const T* items, uint32_t count) {
    static_assert(sizeof(T) % sizeof(uint4) == 0);
    const uint32_t granules = count * (sizeof(T) / sizeof(uint4));
    if (used_ + granules > sizeof(LocalMemory::cache) / sizeof(uint4)) return items;
    uint4* const copy = local_memory().cache + used_;
    for (uint32_t i = threadIdx.x; i < granules; i += kBlockThreads)
      copy[i] = reinterpret_cast<const uint4*>(items)[i];
    used_ += granules;
    return reinterpret_cast<const T*>(copy);
  }

 private:
  uint32_t used_ = 0;
};

template <uint32_t kStreams>
__device__ __forceinline__ void init_queues() {
  Queues& queues = local_memory().queues;
  if (threadIdx.x < (kLoadUnits + kStreams) * kUnitDepth) {
    UnitQueue& unit = queues.units[threadIdx.x / kUnitDepth];
    unit.sent[threadIdx.x].init(1);
    unit.taken[threadIdx.x].init(1);
  }
  if (threadIdx.x < kStreams * kQueueEntries) {
    StreamQueues& stream = queues.streams[threadIdx.x / kQueueEntries];
    const uint32_t at = threadIdx.x % kQueueEntries;
    stream.allocated[at].init(1);
    stream.landed[at].init(1);
    stream.released[at].init(kComputeWarps / kStreams);
    stream.slot_offsets[at] = 0;
    stream.started[at] = at - kQueueEntries;
    if (at == 0) {
      stream.tokens.init();
      stream.stores.init();
    }
  }
  ptx::fence_shared_for_copies();
}

/// A block must not leave while a copy is on its way to it. That wait needs no deadline.
template <uint32_t kStreams>
__device__ __forceinline__ void await_started_copies() {
  if (threadIdx.x >= kStreams * kQueueEntries) return;
  StreamQueues& stream = local_memory().queues.streams[threadIdx.x / kQueueEntries];
  const uint32_t at = threadIdx.x % kQueueEntries;
  while (!stream.landed.try_wait(stream.started[at])) {
  }
}

template <uint32_t kStreams, bool kTraced, class... Handlers>
__global__ void __launch_bounds__(kBlockThreads, 1) interpret(const __grid_constant__ Launch launch) {
  const CoreCode streams = launch.cores[blockIdx.x];
  CacheFiller cache;
  const Core core{
      launch, cache.add(launch.tensors, launch.tensor_count),
      cache.add(launch.dependencies, launch.dependency_count),
      cache.add(launch.code + streams.first, streams.sizes[0] + streams.sizes[1] + streams.sizes[2])};
  init_queues<kStreams>();
  // Launches that were queued behind one that ended early do nothing.
  if (__syncthreads_or(threadIdx.x == 0 &&
                       DeviceWord(launch.status->ending).load(cuda::memory_order_relaxed) != 0) != 0)
    return;

  // Half of the warps are the memory core, and they lend the compute core some of their registers.
  constexpr uint32_t kComputeRegisters = 144, kMemoryRegisters = 112;
  static_assert(kBlockThreads == 2 * kComputeWarps * kWarpSize &&
                (kComputeRegisters + kMemoryRegisters) * kBlockThreads / 2 == 65536);
  const uint32_t warp =
      __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);  // the compiler now knows it is uniform
  if (warp < kComputeWarps) {
    ptx::grow_registers_to<kComputeRegisters>();
    const uint32_t stream = kStreams == 1 ? 0 : warp / (kComputeWarps / kStreams);
    const Uop* code = core.code + streams.sizes[0] + (stream == 0 ? 0 : streams.sizes[1]);
    ComputeStream<kStreams, kTraced, Handlers...>(core, stream)
        .run(code, stream == 0 ? streams.sizes[1] : streams.sizes[2]);
  } else {
    ptx::shrink_registers_to<kMemoryRegisters>();
    const uint32_t unit = warp - kComputeWarps;
    if (unit == kControlUnit) {
      ControlUnit<kStreams, kTraced>(core).run(streams.sizes[0]);
    } else if (unit < kFirstStoreUnit) {
      LoadUnit<kStreams, kTraced>(core, unit - kFirstLoadUnit).run();
    } else if (unit < kFirstStoreUnit + kStreams) {
      StoreUnit<kStreams, kTraced>(core, unit - kFirstStoreUnit).run();
    }
  }
  __syncthreads();
  await_started_copies<kStreams>();
}

}  // namespace headrace::gpu
