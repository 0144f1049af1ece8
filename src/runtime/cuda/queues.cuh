// The queues between the units of a core, which are in its shared memory.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "isa/machine.h"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace headrace::gpu {

/// Whether a count that may have wrapped has got to a target.
__device__ __forceinline__ bool reached(uint32_t count, uint32_t target) {
  return static_cast<int32_t>(count - target) >= 0;
}

/// The value of an EventCount, and how many times it has been published.
struct Tally {
  uint32_t count = 0, rises = 0;

  __device__ Tally plus(uint32_t more) const { return {count + more, rises + 1}; }
};

/// A count that one warp raises and any warp can wait on. The mbarrier is only a doorbell, on which a waiter
/// parks without issuing instructions. Unlike an mbarrier alone, the count may run any distance ahead.
class EventCount {
 public:
  __device__ void init() {
    tally_ = {};
    doorbell_.init(1);
  }

  /// Called by a whole warp, with consecutive tallies. Releases to whoever sees the tally in get() or poll().
  __device__ __forceinline__ void publish(Tally tally) {
    ptx::as_one([&] {
      ptx::store_release_shared(tally_, {tally.count, tally.rises});
      doorbell_.arrive();
    });
    // Some thread must see each phase complete before the next arrival, and there may be no waiter.
    while (!ptx::all(doorbell_.test(tally.rises - 1))) {
    }
  }

  __device__ uint32_t get() const { return ptx::load_acquire_shared(tally_).x; }

  /// For a whole warp. Returns the count, after a pause if it is short of `target`.
  __device__ uint32_t poll(uint32_t target) {
    const uint2 tally = ptx::load_acquire_shared(tally_);
    // try_wait parks the warp only if its result is used. A warp that spins slows all the others' barriers.
    return ptx::all(reached(tally.x, target)) || !ptx::all(doorbell_.try_wait(tally.y)) ? tally.x : get();
  }

 private:
  ptx::Mbarrier doorbell_;
  uint2 tally_;
};

/// A barrier for each item of an endless sequence, as long as items kSize apart never overlap in time.
template <uint32_t kSize>
struct BarrierRing {
  ptx::Mbarrier barriers[kSize];

  __device__ ptx::Mbarrier& operator[](uint32_t item) { return barriers[item % kSize]; }

  /// The phase before the first counts as complete, so items -kSize to -1 are.
  __device__ bool test(uint32_t item) { return (*this)[item].test(item / kSize); }
  __device__ bool try_wait(uint32_t item) { return (*this)[item].try_wait(item / kSize); }
};

/// A memory µop with its registers applied, on its way from the control unit to a load or store unit.
struct alignas(16) Request {
  static constexpr uint32_t kEndOfStep = 0xFFFFFFFE, kEndOfLaunch = 0xFFFFFFFF;  // in place of a pc

  /// What the control unit has found at a weave that `skips`. If the slab is there, `row` and `col` are in
  /// it.
  enum class Slab : uint8_t { kUnknown, kThere, kAbsent };

  uint32_t pc;
  uint32_t step;
  uint16_t plane;
  uint8_t slot;  // of its first entry, in a wide core
  Slab slab;
  uint32_t row, col;        // `row` is the first page of a load.pages, and `last` of a store.picked
  uint32_t entry, entries;  // of a load: its run of entries in the stream's queue
  uint32_t ticket;          // the count to wait for: of stores for a load, of tokens for a store
};

struct UnitQueue {
  Request requests[kUnitDepth];
  BarrierRing<kUnitDepth> sent, taken;
};

/// The queues between the memory core and one compute stream. Entries are numbered from the start of the
/// launch, and entry n uses element n % kQueueEntries of each array.
struct StreamQueues {
  EventCount allocated;                  // control unit -> load units
  BarrierRing<kQueueEntries> landed;     // load unit and copy engine -> compute warps
  BarrierRing<kQueueEntries> released;   // compute warps -> control unit
  uint32_t slot_offsets[kQueueEntries];  // from the start of the arena
  uint32_t ring_starts[kQueueEntries];   // with one stream: in bytes round the ring, since the launch began
  uint32_t started[kQueueEntries];       // the latest entry whose load has begun
  EventCount tokens;                     // compute stream -> store unit
  EventCount stores;                     // store unit -> load units
  uint32_t is_ending;                    // whether a compute warp has exited early

  /// Of an entry that is allocated. Once it is released, that of a later one may take its place.
  __device__ uint32_t ring_start(uint32_t entry) const {
    return ptx::load_relaxed_shared(ring_starts[entry % kQueueEntries]);
  }
};

struct Queues {
  UnitQueue units[kLoadUnits + kMaxStreams];
  StreamQueues streams[kMaxStreams];
  uint32_t cut_short[kQueueEntries];  // of stream 0: the latest entry that was an absent slab's only tile
  BarrierRing<kQueueEntries> given;   // compute warps -> store unit, by the count of tiles given
  uint32_t exited;                    // how many load units have exited

  /// For the whole block, which must then synchronise. `rank` numbers its threads, in any order.
  __device__ __forceinline__ void init(uint32_t rank, uint32_t warps_per_stream) {
    if (rank < (kLoadUnits + kMaxStreams) * kUnitDepth) {
      UnitQueue& unit = units[rank / kUnitDepth];
      unit.sent[rank].init(1);
      unit.taken[rank].init(1);
    }
    if (rank < kMaxStreams * kQueueEntries) {
      StreamQueues& stream = streams[rank / kQueueEntries];
      const uint32_t at = rank % kQueueEntries;
      stream.landed[at].init(1);
      stream.released[at].init(warps_per_stream);
      if (rank == at) given[at].init(warps_per_stream);
      stream.slot_offsets[at] = stream.ring_starts[at] = 0;
      stream.started[at] = at - kQueueEntries;
      if (rank == at) cut_short[at] = at - kQueueEntries;
      if (at == 0) {
        stream.allocated.init();
        stream.tokens.init();
        stream.stores.init();
        stream.is_ending = 0;
      }
    }
    if (rank == 0) exited = 0;
    ptx::fence_shared_for_copies();
  }

  /// Called by a load unit as it exits, since a block must outlive the copies into its shared memory. In a
  /// wide core the wait is bounded, because a multicast from a core that has exited never arrives.
  template <bool kWide>
  __device__ __forceinline__ void await_started_copies() {
    static_assert(kQueueEntries == ptx::kWarpSize);
    constexpr uint32_t kMostTries = 1 << 18;  // some milliseconds
#pragma unroll 1
    for (StreamQueues& stream : streams) {
#pragma unroll 1
      for (uint32_t tries = 0; !kWide || tries < kMostTries; ++tries) {
        if (ptx::all(stream.landed.test(ptx::load_relaxed_shared(stream.started[ptx::lane_id()])))) break;
      }
    }
  }

  __device__ void count_exit() {
    ptx::as_one([&] { BlockWord(exited).fetch_add(1, cuda::memory_order_release); });
  }

  __device__ bool have_load_units_exited() {
    return BlockWord(exited).load(cuda::memory_order_acquire) == kLoadUnits;
  }

 private:
  using BlockWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_block>;
};

/// A task's pc on its way from the control unit to a compute stream, one at a time.
struct Mailbox {
  BarrierRing<1> posted, taken;
  uint32_t pc;
};

/// What only a wide core has.
struct alignas(16) WideQueues {
  Mailbox tasks[kMaxStreams];
  uint32_t consumed[kMaxStreams];  // how many entries each stream's first warp is done with
  /// The cluster's other core writes an entry's number plus one here, once it has a slot for that entry.
  uint32_t granted[kQueueEntries];

  /// For the whole block, before Queues::init.
  __device__ __forceinline__ void init(uint32_t warps_per_stream) {
    if (threadIdx.x < kQueueEntries) granted[threadIdx.x] = 0;
    if (threadIdx.x < kMaxStreams) {
      tasks[threadIdx.x].posted[0].init(1);
      tasks[threadIdx.x].taken[0].init(warps_per_stream);
      consumed[threadIdx.x] = 0;
    }
  }
};

}  // namespace headrace::gpu
