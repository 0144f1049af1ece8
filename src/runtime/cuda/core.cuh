// One SM's shared memory: its queues, a cache of its tables and code, its arena and its slots, in that order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/std/bit>

#include "isa/gpu_handler.cuh"
#include "isa/pool_code.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/queues.cuh"

namespace headrace::gpu {

constexpr uint32_t kCacheGranules = (kRuntimeBytes - sizeof(Queues)) / sizeof(uint4);

struct LocalMemory {
  Queues queues;
  uint4 cache[kCacheGranules];
};
static_assert(sizeof(LocalMemory) == kRuntimeBytes && kRuntimeBytes % kSlotAlignment == 0);

// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initialiser
extern __shared__ __align__(kSlotAlignment) std::byte shared_memory[];

__device__ __forceinline__ LocalMemory& local_memory() {
  return *reinterpret_cast<LocalMemory*>(shared_memory);
}

/// The queues of a wide core occupy the start of the cache.
__device__ __forceinline__ WideQueues& wide_queues(LocalMemory& memory = local_memory()) {
  return *reinterpret_cast<WideQueues*>(memory.cache);
}

__device__ __forceinline__ std::byte* arena_at(uint32_t offset) {
  return shared_memory + kRuntimeBytes + offset;
}

/// A constant array in global memory, cached in shared memory from item `first_cached` on as far as it fits.
///
/// A generic pointer could stand for either memory, but the compiler would then assume that the loaded values
/// differ between lanes; see ptx/warp.cuh.
template <class T>
class Table {
 public:
  /// Called by the whole block, which must then synchronise. `used` counts the cache's granules. Giving each
  /// table another `first_thread` makes their loads overlap, which shortens the time to the first µop.
  __device__ __forceinline__ Table(const T* items, uint32_t count, uint32_t first_cached, uint32_t& used,
                                   uint32_t first_thread)
      : items_(reinterpret_cast<const uint4*>(items)),
        cached_at_(ptx::from_lane(0, ptx::shared_address(local_memory().cache + used))),
        first_cached_(first_cached),
        cached_(min(count - first_cached, (kCacheGranules - used) / kGranules)) {
#pragma unroll 1
    for (uint32_t i = (threadIdx.x - first_thread) % kBlockThreads; i < cached_ * kGranules;
         i += kBlockThreads)
      local_memory().cache[used + i] = items_[first_cached * kGranules + i];
    used += cached_ * kGranules;
  }

  __device__ __forceinline__ T operator[](uint32_t number) const {
    return at(number, items_ + size_t{number} * kGranules);
  }

  /// Reads an item from the cache, or else from the address `global`.
  __device__ __forceinline__ T at(uint32_t number, const uint4* global) const {
    struct {
      uint4 at[kGranules];
    } granules;
    const uint32_t rank = number - first_cached_;
    if (rank < cached_) {
#pragma unroll
      for (uint32_t i = 0; i < kGranules; ++i)
        granules.at[i] = ptx::load_constant_shared(cached_at_ + rank * sizeof(T) + i * sizeof(uint4));
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kGranules; ++i) granules.at[i] = __ldg(global + i);
    }
    return cuda::std::bit_cast<T>(granules);
  }

  __device__ const T* items() const { return reinterpret_cast<const T*>(items_); }

 private:
  static constexpr uint32_t kGranules = sizeof(T) / sizeof(uint4);

  const uint4* items_;
  uint32_t cached_at_;  // a shared address; the shuffle keeps ptxas from working it out anew at each use
  uint32_t first_cached_, cached_;  // in items
};

/// What every unit of a core knows.
struct Core {
  const Launch& launch;
  /// For the sizes that all ranks share. It is at a constant address, and so takes no register in a handler's
  /// loop.
  const Launch& first_launch;
  Table<LinkedTensor> tensors;
  Table<LinkedDependency> dependencies;
  Table<Uop> compute;  // the streams' sections, end to end
  Table<Uop> memory;
  uint32_t first_step = launch.first_step;

  /// A µop of the section that starts at `first` in `code`, or with kWide perhaps one of a task.
  template <bool kWide>
  __device__ __forceinline__ Uop uop_at(const Table<Uop>& code, uint32_t first, uint32_t pc) const {
    if constexpr (!kWide) return code[first + pc];
    const Uop* const global =
        pc < kFirstTaskPc ? code.items() + first + pc : launch.pools.code + (pc - kFirstTaskPc);
    return code.at(first + pc, reinterpret_cast<const uint4*>(global));
  }
};

/// Where a row starts in a step's copy of a tensor.
__device__ __forceinline__ std::byte* row_of(const LinkedTensor& tensor, uint32_t step, uint32_t plane,
                                             uint32_t row) {
  const auto number = static_cast<uint32_t>(tensor.layout.first_row(step, plane)) + row;
  return tensor.data + uint64_t{number} * tensor.pitch;
}

__device__ __forceinline__ int32_t element_of(const LinkedTensor& table, uint32_t step, uint32_t row,
                                              uint32_t col, uint32_t plane = 0) {
  return ptx::load_cached(reinterpret_cast<const int32_t*>(row_of(table, step, plane, row)) + col);
}

}  // namespace headrace::gpu
