// The persistent kernel: a block is one core, and each of its warps takes up one role.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/grid.cuh"
#include "ptx/registers.cuh"
#include "runtime/cuda/compute_stream.cuh"
#include "runtime/cuda/control_unit.cuh"
#include "runtime/cuda/load_unit.cuh"
#include "runtime/cuda/prefetcher.cuh"
#include "runtime/cuda/store_unit.cuh"

namespace headrace::gpu {

/// Called by the block's first kThreads. Waits for the previous kernel, which a programmatic launch may
/// overlap. Returns false if an earlier launch ended early, in which case this one must do nothing.
template <class Build, uint32_t kThreads>
__device__ __forceinline__ bool await_predecessor(Core& core) {
  const Launch& launch = core.launch;
  ptx::await_previous_kernel();
  ptx::admit_next_kernel();
  const bool counts_steps = !Build::kHasRanks && launch.step_counts != nullptr;
  uint32_t step = launch.first_step;
  if (counts_steps) step = DeviceWord(launch.step_counts[blockIdx.x]).load(cuda::memory_order_relaxed);
  const bool has_ended = ptx::named_sync_any<kThreads>(
      0, threadIdx.x == 0 && SharedWord<Build>(launch.status->ending).load(cuda::memory_order_relaxed) != 0);
  if (counts_steps && threadIdx.x == 0) launch.step_counts[blockIdx.x] = step + 1;
  core.first_step = ptx::from_lane(0, step);
  if constexpr (Build::kWide) {
    AwaitCluster()();  // the other core's queues are initialised after this
    if (has_ended) AwaitCluster()();
  }
  return !has_ended;
}

template <class Build>
struct MemoryCore {
  static constexpr bool kHasPrefetcher = Build::kStreams == 1 && !Build::kManyRows;  // as its last warp

  /// Called by each warp of the memory core. `size` is the length of the memory section.
  __device__ __forceinline__ static void run(const Core& core, uint32_t size, uint32_t unit) {
    if (unit == kControlUnit) {
      ControlUnit<Build>(core, size).run();
    } else if (unit < kFirstStoreUnit) {
      LoadUnit<Build>(core, unit - kFirstLoadUnit).run();
    } else if (unit < kFirstStoreUnit + Build::kStreams) {
      StoreUnit<Build>(core, unit - kFirstStoreUnit).run();
    } else if (kHasPrefetcher && core.launch.prefetch_tiles != 0) {
      Prefetcher<Build>(core, size).run();
    }
  }
};

/// Called by each compute warp. Their threads have kRegisters registers on average.
template <class Build, class Handlers, uint32_t kRegisters>
__device__ __forceinline__ void run_compute_core(const Core& core, const CoreCode& code, uint32_t warp) {
  const uint32_t stream = Build::kStreams == 1 ? 0 : warp / (kComputeWarps / Build::kStreams);
  if constexpr (!Build::kWide || Build::kStreams == 1) {
    ptx::grow_registers_to<kRegisters>();
    ComputeStream<Build, Handlers>(core, stream, warp)
        .run(stream == 0 ? 0 : code.sizes[1], stream == 0 ? code.sizes[1] : code.sizes[2]);
  } else if (constexpr uint32_t kMoved = 32; stream == kVectorStream) {
    ptx::grow_registers_to<kRegisters - kMoved>();
    ComputeStream<Build, Handlers, true>(core, kVectorStream, warp).run(code.sizes[1], code.sizes[2]);
  } else {
    ptx::grow_registers_to<kRegisters + kMoved>();
    ComputeStream<Build, Handlers>(core, 0, warp).run(0, code.sizes[1]);
  }
}

template <class Build>
using Argument = std::conditional_t<Build::kHasRanks, RankLaunches, Launch>;

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is the kernel's argument
__device__ __forceinline__ const Launch& launch_of(const Launch& launch, uint32_t /*row*/) { return launch; }
__device__ __forceinline__ const Launch& launch_of(const RankLaunches& launches, uint32_t row) {
  return launches.rows[row];
}

template <class Build, class Handlers, class Memory = MemoryCore<Build>>
__global__ void __launch_bounds__(kBlockThreads, 1)
    interpret(const __grid_constant__ Argument<Build> argument) {
  const Launch& launch = launch_of(argument, blockIdx.y);
  const CoreCode code = launch.cores[blockIdx.x];
  uint32_t cached = Build::kWide ? sizeof(WideQueues) / sizeof(uint4) : 0;
  Core core{launch,
            launch_of(argument, 0),
            {launch.tensors, launch.tensor_count, 0, cached, 0},
            {launch.dependencies, launch.dependency_count, 0, cached, 128},
            {launch.code + code.first + code.sizes[0], code.sizes[1] + code.sizes[2], 0, cached, 256},
            {launch.code + code.first, code.sizes[0], code.hot_pc, cached, 384}};
  // The lanes of a warp initialise barriers one at a time, which shows in a short launch, so the work is
  // spread across warps. A wide kernel runs long, and would spill if it did the same.
  const uint32_t across_warps = ptx::lane_id() * (kBlockThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if constexpr (Build::kWide) wide_queues().init(kComputeWarps / Build::kStreams);
  local_memory().queues.init(Build::kWide ? threadIdx.x : across_warps, kComputeWarps / Build::kStreams);
  const uint32_t warp = ptx::from_lane(0, threadIdx.x / kWarpSize);  // the compiler now knows it is uniform
#pragma unroll 1
  for (uint32_t tensor = warp; tensor < launch.tensor_count * (Build::kWide ? 2 : 1);
       tensor += kBlockThreads / kWarpSize)
    ptx::as_one([&] { ptx::acquire_map(&launch.maps[tensor]); });
  constexpr bool kPrefetchesEarly =
      std::is_same_v<Memory, MemoryCore<Build>> && MemoryCore<Build>::kHasPrefetcher;
  if constexpr (kPrefetchesEarly) {
    __syncthreads();
  } else if (!await_predecessor<Build, kBlockThreads>(core)) {
    return;
  }
  // The other warps wait only after `setmaxnreg`, which the prefetch warp's whole warpgroup must reach.
  const auto may_begin = [&] {
    constexpr uint32_t kPrefetchWarp = kBlockThreads / kWarpSize - 1;
    return !kPrefetchesEarly || warp == kPrefetchWarp ||
           await_predecessor<Build, kPrefetchWarp * kWarpSize>(core);
  };

  // Half of the warps are the memory core, and they lend the compute core some of their registers.
  constexpr uint32_t kWideRegisters = Build::kStreams == 1 ? 200 : 176;
  constexpr uint32_t kDecodeRegisters = Build::kStreams != 1 && !Build::kTraced ? 144 : 152;
  constexpr uint32_t kComputeRegisters = Build::kWide ? kWideRegisters : kDecodeRegisters,
                     kMemoryRegisters = 256 - kComputeRegisters;
  static_assert(kBlockThreads == 2 * kComputeWarps * kWarpSize &&
                (kComputeRegisters + kMemoryRegisters) * kBlockThreads / 2 == 65536);
  if (warp < kComputeWarps) {
    if (may_begin()) run_compute_core<Build, Handlers, kComputeRegisters>(core, code, warp);
  } else {
    ptx::shrink_registers_to<kMemoryRegisters>();
    if (may_begin()) Memory::run(core, code.sizes[0], warp - kComputeWarps);
  }
}

}  // namespace headrace::gpu
