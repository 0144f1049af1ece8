// Accesses that cuda::atomic_ref cannot express well.
#pragma once

#include <cstdint>

#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

namespace headrace::ptx {

/// Four relaxed loads, at device scope or at system scope. Each word is atomic; the four together are not.
template <bool kInSystem>
__device__ __forceinline__ uint4 load_relaxed(const void* from) {
  uint4 words;
  if constexpr (kInSystem) {  // NOLINT(bugprone-branch-clone): the assembly differs
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from)
                 : "memory");
  } else {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from)
                 : "memory");
  }
  return words;
}

template <bool kInSystem>
__device__ __forceinline__ void store_relaxed(void* to, uint4 words) {
  if constexpr (kInSystem) {  // NOLINT(bugprone-branch-clone): the assembly differs
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
  } else {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
                 : "memory");
  }
}

/// Relaxed, at system scope. It returns nothing, so the thread does not wait for a peer's answer.
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes it
__device__ __forceinline__ void increment_in_system(uint32_t* word) {
  asm volatile("red.relaxed.sys.global.add.u32 [%0], 1;" ::"l"(word) : "memory");
}

/// An ordinary load, from memory that is known to be global.
__device__ __forceinline__ int32_t load_cached(const int32_t* from) {
  int32_t word = 0;
  asm volatile("ld.global.s32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

/// A hint that load_cached() will want this word.
__device__ __forceinline__ void prefetch_cached(const int32_t* word) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(word));
}

/// Keeps the optimiser from lifting what is derived from a value out of a loop.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

/// As kept(), for a pointer to shared memory.
template <class T>
__device__ __forceinline__ T* kept_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(kept(shared_address(pointer))));
}

// The rest is for shared memory at block scope, where atomic_ref would use a generic address.

/// Of bytes that were written before the block's first barrier, and never since.
__device__ __forceinline__ uint4 load_constant_shared(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address));
  return words;
}

/// The two words are one access.
__device__ __forceinline__ uint2 load_acquire_shared(const uint2& from) {
  uint64_t words = 0;
  asm volatile("ld.acquire.cta.shared.u64 %0, [%1];" : "=l"(words) : "r"(shared_address(&from)) : "memory");
  return {static_cast<uint32_t>(words), static_cast<uint32_t>(words >> 32)};
}

__device__ __forceinline__ void store_release_shared(uint2& to, uint2 words) {
  asm volatile("st.release.cta.shared.u64 [%0], %1;" ::"r"(shared_address(&to)),
               "l"(uint64_t{words.y} << 32 | words.x)
               : "memory");
}

__device__ __forceinline__ uint32_t load_relaxed_shared(const uint32_t& from) {
  uint32_t word = 0;
  asm volatile("ld.relaxed.cta.shared.u32 %0, [%1];" : "=r"(word) : "r"(shared_address(&from)) : "memory");
  return word;
}

__device__ __forceinline__ void store_relaxed_shared(uint32_t& to, uint32_t word) {
  asm volatile("st.relaxed.cta.shared.u32 [%0], %1;" ::"r"(shared_address(&to)), "r"(word) : "memory");
}

}  // namespace headrace::ptx
