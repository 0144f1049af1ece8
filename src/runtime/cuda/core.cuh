// One SM's shared memory: its queues, a cache of its code, its slots and its arena, in that order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/gpu_handler.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "runtime/cuda/launch.h"

namespace headrace::gpu {

/// Whether a count that may have wrapped has got to a target.
__device__ __forceinline__ bool reached(uint32_t count, uint32_t target) {
  return static_cast<int32_t>(count - target) >= 0;
}

/// A count that one thread raises and any warp can wait on. The mbarrier is only a doorbell, which parks
/// a waiter where it takes no issue slots. Unlike an mbarrier alone, the count may run any distance ahead.
class EventCount {
 public:
  __device__ void init() {
    count_ = 0;
    bell_.init(1);
  }

  /// `count` is one more than before. Releases to whoever sees it in poll().
  __device__ void raise_to(uint32_t count) {
    ptx::store_release_shared(count_, count);
    bell_.arrive();
  }

  __device__ bool poll(uint32_t target) {
    const uint32_t count = ptx::load_acquire_shared(count_);
    if (reached(count, target)) return true;
    bell_.try_wait(count);
    return reached(ptx::load_acquire_shared(count_), target);
  }

 private:
  ptx::Mbarrier bell_;
  uint32_t count_;
};

/// A memory µop with its registers applied, on its way from the control unit to a load or store unit.
struct alignas(16) Request {
  static constexpr uint32_t kEndOfStep = 0xFFFFFFFE, kEndOfLaunch = 0xFFFFFFFF;  // in place of a pc

  uint32_t pc;
  uint32_t step;
  uint32_t plane, row, col;  // of load.pages, `row` is the first page
  uint32_t entry, entries;   // of a load: its run of entries in the stream's queue
  uint32_t ticket;           // the count to wait for: of stores for a load, of tokens for a store
};

/// A barrier for each item of an endless sequence, as long as items kSize apart never overlap in time.
template <uint32_t kSize>
struct BarrierRing {
  ptx::Mbarrier barriers[kSize];

  __device__ ptx::Mbarrier& operator[](uint32_t item) { return barriers[item % kSize]; }
  /// The phase before the first counts as complete, so items -kSize to -1 are.
  __device__ static uint32_t phase(uint32_t item) { return item / kSize; }
  __device__ bool try_wait(uint32_t item) { return (*this)[item].try_wait(phase(item)); }
};

struct UnitQueue {
  Request requests[kUnitDepth];
  BarrierRing<kUnitDepth> sent, taken;
};

/// The queues between the memory core and one compute stream. Entries are numbered from the start of the
/// launch, and entry n uses element n % kQueueEntries of each array.
struct StreamQueues {
  BarrierRing<kQueueEntries> allocated;  // control unit -> load unit
  BarrierRing<kQueueEntries> landed;     // load unit and copy engine -> compute warps
  BarrierRing<kQueueEntries> released;   // compute warps -> control unit
  uint32_t slot_offsets[kQueueEntries];
  uint32_t started[kQueueEntries];  // the latest entry whose load has begun
  EventCount tokens;                // compute stream -> store unit
  EventCount stores;                // store unit -> load units
};

struct Queues {
  UnitQueue units[kLoadUnits + kMaxStreams];
  StreamQueues streams[kMaxStreams];
};

struct LocalMemory {
  Queues queues;
  uint4 cache[(kRuntimeBytes - sizeof(Queues)) / sizeof(uint4)];
};
static_assert(sizeof(LocalMemory) == kRuntimeBytes && kRuntimeBytes % 1024 == 0,
              "swizzled slots start on 1024 bytes");

extern __shared__ __align__(1024) std::byte shared_memory[];

__device__ __forceinline__ LocalMemory& local_memory() {
  return *reinterpret_cast<LocalMemory*>(shared_memory);
}
__device__ __forceinline__ std::byte* slot_memory() { return shared_memory + kRuntimeBytes; }

/// What every unit of a core knows. The tables and the code are in the cache if they fit.
struct Core {
  const Launch& launch;
  const LinkedTensor* tensors;
  const LinkedDependency* dependencies;
  const Uop* code;

  __device__ std::byte* arena(Place place) const {
    return slot_memory() + launch.slots * launch.slot_bytes + place.offset();
  }

  __device__ uint32_t& counter(uint16_t dependency, uint32_t plane) const {
    return dependencies[dependency].counters[plane * kCounterStride];
  }

  __device__ const int32_t* table_row(uint16_t table, uint32_t step, uint32_t row) const {
    const LinkedTensor& tensor = tensors[table];
    return reinterpret_cast<const int32_t*>(tensor.data +
                                            (tensor.layout.first_row(step, 0) + row) * tensor.pitch);
  }
};

}  // namespace headrace::gpu
