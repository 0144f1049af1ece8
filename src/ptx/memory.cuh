// Accesses that cuda::atomic_ref cannot express well.
#pragma once

#include <cstdint>

#include "ptx/barrier.cuh"

namespace headrace::ptx {

/// Four relaxed loads at device scope. Each word is atomic; the four together are not.
__device__ __forceinline__ uint4 load_relaxed(const void* from) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from)
               : "memory");
  return words;
}

__device__ __forceinline__ void store_relaxed(void* to, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

/// Keeps the optimiser from lifting what is derived from a pointer out of a loop.
template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

/// Acquire and release at block scope on shared memory, where atomic_ref would use a generic address.
__device__ __forceinline__ uint32_t load_acquire_shared(const uint32_t& from) {
  uint32_t word = 0;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(word) : "r"(shared_address(&from)) : "memory");
  return word;
}

__device__ __forceinline__ void store_release_shared(uint32_t& to, uint32_t word) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&to)), "r"(word) : "memory");
}

__device__ __forceinline__ void store_relaxed_shared(uint32_t& to, uint32_t word) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&to)), "r"(word) : "memory");
}

}  // namespace headrace::ptx
