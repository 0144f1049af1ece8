// The interpreter with an executor in the place of each core's prefetch warp, which is the block's last warp.
#pragma once

#include <cstdint>

#include "headrace/async/detail/root.h"
#include "headrace/bridge/interpreter.cuh"

// Every warp keeps the 128 registers that it starts with. In a kernel with indirect calls, ptxas 13.0 either
// ignores `setmaxnreg` or crashes.
namespace headrace::ptx {

template <>
__device__ inline void grow_registers_to<144>() {}
template <>
__device__ inline void shrink_registers_to<112>() {}

}  // namespace headrace::ptx

namespace headrace::async::detail {

using Build = gpu::BuildFor<1, false>;

template <class Root>
struct MemoryCoreWithExecutor {
  __device__ __forceinline__ static void run(const gpu::Core& core, uint32_t size, uint32_t unit) {
    constexpr uint32_t kLastUnit = gpu::kBlockThreads / kLanes - kComputeWarps - 1;
    static_assert(kLastUnit >= kFirstStoreUnit + Build::kStreams);
    if (unit != kLastUnit) return gpu::MemoryCore<Build>::run(core, size, unit);

    // The loader adds the plan as a last tensor, and the executor's slots after the program's.
    const gpu::Launch& launch = core.launch;
    const auto& plan = *reinterpret_cast<const Plan*>(launch.tensors[launch.tensor_count - 1].data);
    const gpu::DeviceWord program_ending(launch.status->ending);
    execute<Root>(plan, blockIdx.x, gpu::arena_at(launch.slots_offset + launch.slots * launch.slot_bytes),
                  [&] { return program_ending.load(kRelaxed) != 0; });

    // The units that wait for a task that failed would otherwise do so until their own deadline.
    if (lane() != 0 || executor().watch().ending() == Ending::kDone) return;
    uint32_t running = 0;
    program_ending.compare_exchange_strong(running, static_cast<uint32_t>(headrace::Ending::kCancelled),
                                           kRelaxed);
    gpu::HostWord(launch.host->ended_early).store(1, kRelaxed);
  }
};

/// Each handler adds seconds to the build of every file that has a Program.
using Handlers = ops::HandlerSet<ops::OperatorList<ops::Matvec, ops::Elementwise, ops::RmsNorm>>;

inline std::vector<uint32_t> handled_opcodes() {
  return Handlers::opcodes<gpu::ComputeStream<Build, Handlers>>();
}

template <class Root>
Entry interpreter_of() {
  return reinterpret_cast<Entry>(&gpu::interpret<Build, Handlers, MemoryCoreWithExecutor<Root>>);
}

}  // namespace headrace::async::detail
