// The barrier of a compute stream's warps, which is also their exit hook: once one exits, the rest follow.
#pragma once

#include <cstdint>

#include "ptx/warpgroup.cuh"
#include "runtime/cuda/core.cuh"

namespace headrace::gpu {

/// A warp that exits sets a flag and arrives at the barrier, and each that then sees the flag does likewise.
/// So nobody waits for a warp that has gone.
template <uint32_t kThreads>
struct FlagBarrier {
  uint32_t stream = 0;

  __device__ __forceinline__ void join() const {
    ptx::named_sync<kThreads>(1 + stream);  // 0 is the whole block's
    if (ptx::all(ptx::load_relaxed_shared(flag()) == 0)) return;
    ptx::named_arrive<kThreads>(1 + stream);
    ptx::exit();
  }

  __device__ __forceinline__ void operator()() const {
    ptx::store_relaxed_shared(flag(), 1);
    __threadfence_block();
    ptx::named_arrive<kThreads>(1 + stream);
  }

  /// Without a barrier at the stream's end, ptxas takes the memory core's warps to be divergent.
  __device__ __forceinline__ void finish() const { ptx::named_sync<kThreads>(1 + stream); }

 private:
  __device__ uint32_t& flag() const { return local_memory().queues.streams[stream].is_ending; }
};

/// For a kernel with wgmma, which all four warps of a warpgroup must issue. They vote at the barrier, and so
/// all exit at the same one. That takes 100 cycles longer.
template <uint32_t kThreads>
struct VotingBarrier {
  uint32_t stream = 0;

  /// A warp must not exit or make a call while its wgmma instructions are in flight.
  __device__ __forceinline__ static void before_exit() { ptx::await_products<0>(); }

  /// No warp may give up on a tile that the others then see land. Once the load units have exited, no more
  /// tiles land.
  __device__ __forceinline__ static bool may_exit() {
    return ptx::all(local_memory().queues.have_load_units_exited());
  }

  __device__ __forceinline__ void join() const {
    before_exit();
    if (ptx::named_sync_any<kThreads>(1 + stream, false)) ptx::exit();
  }

  __device__ __forceinline__ void operator()() const { ptx::named_sync_any<kThreads>(1 + stream, true); }

  /// Another warp may be exiting.
  __device__ __forceinline__ void finish() const { (*this)(); }
};

}  // namespace headrace::gpu
