// Barriers within a thread block.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace headrace::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// An mbarrier in shared memory. An arrival releases and a successful wait acquires, at block scope.
class Mbarrier {
 public:
  __device__ void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// Arrives, and makes the phase wait for copies of this many bytes too.
  __device__ void arrive_and_expect(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  /// Whether the phase, which must be the current or the previous one, is complete. If it is not, the
  /// hardware parks the thread until it is or a short time has passed.
  __device__ bool try_wait(uint32_t phase) { return cuda::ptx::mbarrier_try_wait_parity(&state_, phase & 1); }
  /// Likewise, without parking.
  __device__ bool test(uint32_t phase) { return cuda::ptx::mbarrier_test_wait_parity(&state_, phase & 1); }

 private:
  uint64_t state_;
};

/// Joins `kThreads` threads at a named barrier.
template <uint32_t kThreads>
__device__ __forceinline__ void named_sync(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

/// Counts towards named_sync(), without waiting.
template <uint32_t kThreads>
__device__ __forceinline__ void named_arrive(uint32_t barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

/// Joins `kThreads` threads at a named barrier, and tells each whether any of them passed true.
template <uint32_t kThreads>
__device__ __forceinline__ bool named_sync_any(uint32_t barrier, bool vote) {
  uint32_t any = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(barrier), "n"(kThreads), "r"(static_cast<uint32_t>(vote))
               : "memory");
  return any != 0;
}

}  // namespace headrace::ptx
