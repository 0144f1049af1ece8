// An executor as a warp of a Hopper SM.
#pragma once

#ifndef __clang__
#error "nvcc has no coroutines in device code. Build this file with headrace_add_async_executable."
#endif

// This has no effect if <coroutine> has been included already.
#pragma clang force_cuda_host_device begin
#include <coroutine>
#pragma clang force_cuda_host_device end

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>
#include <utility>

#include "headrace/async/detail/backend.h"
#include "headrace/bridge/ptx.cuh"

/// Marks a task, and any function that one calls.
#define HEADRACE_ASYNC __device__

/// Marks a class with a destructor that device code passes by value. clang 22 passes any argument as a copy
/// of its bytes, and without this mark the caller then destroys the original, even if the callee moved from
/// it.
#define HEADRACE_RELOCATABLE [[clang::trivial_abi]]

namespace headrace::async::detail {

template <class T>
using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;
constexpr auto kRelaxed = cuda::memory_order_relaxed;
constexpr auto kAcquire = cuda::memory_order_acquire;
constexpr auto kRelease = cuda::memory_order_release;

using Count = uint32_t;  // as the back end's dependencies have it

constexpr uint32_t kLanes = ptx::kWarpSize;
__device__ inline uint32_t lane() { return ptx::lane_id(); }
__device__ inline void sync_lanes() { __syncwarp(); }
using ptx::from_lane;
using ptx::lanes_before_first;

__device__ inline uint64_t now_ns() { return cuda::ptx::get_sreg_globaltimer(); }
__device__ inline void nap() { __nanosleep(64); }
__device__ inline void terminate() { __builtin_trap(); }

// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initialiser
extern __shared__ __align__(1024) std::byte block_memory[];

/// Executors are the last warps of their block, and lie at the end of its shared memory in the same order.
/// So a warp finds its own from any function, whatever else the kernel does.
__device__ inline void* executor_storage() {
  // Volatile, or the optimiser would keep the spawner's answer in the frame of a task that is then stolen.
  uint32_t thread = 0, bytes = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  const uint32_t offset = bytes - (blockDim.x / kLanes - thread / kLanes) * kExecutorBytes;
  return __builtin_assume_aligned(block_memory + offset, 16);
}

/// One bulk copy at a time, between global and shared memory.
class Transfer {
 public:
  __device__ void init() {
    landed_.init(1);
    phase_ = 0;
    is_store_ = false;
  }

  __device__ void load(void* to, const void* from, uint32_t bytes) {
    ptx::fence_shared_for_copies();  // after init(), and the lanes' use of `to`
    landed_.arrive_and_expect(bytes);
    ptx::copy_bytes(to, from, bytes, landed_, ptx::cache_policy(false));
  }

  __device__ void store(void* to, const void* from, uint32_t bytes) {
    ptx::fence_shared_for_copies();
    ptx::store_bytes(to, from, bytes);
    is_store_ = true;
  }

  /// True once for each copy. The end of a store cannot be polled, so this waits for it.
  __device__ bool try_finish() {
    if (std::exchange(is_store_, false)) {
      ptx::await_sources();
      ptx::await_stored();
      return true;
    }
    if (!landed_.test(phase_)) return false;
    phase_ += 1;
    return true;
  }

 private:
  ptx::Mbarrier landed_;
  uint32_t phase_;
  bool is_store_;
};

/// Orders later copies after the accesses to global memory that this task has made or acquired.
__device__ inline void fence_for_copies() { ptx::fence_global_for_copies(); }

inline std::unique_ptr<Backend> open_backend() { return open_warps(); }

}  // namespace headrace::async::detail
