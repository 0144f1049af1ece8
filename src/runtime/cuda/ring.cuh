// A wide core has no allocator. Every entry takes the next slot round a ring, which is free once the entry
// that many slots before has been released. So whoever fills a slot waits for that directly, and the cores of
// a cluster, whose queues match, give a tile the same slot. The vector stream of a split core has no slots,
// so only its queue limits it.
#pragma once

#include <cstdint>

#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

class RingCursor {
 public:
  __device__ explicit RingCursor(const Launch& launch, uint32_t slot = 0) : launch_(launch), slot_(slot) {}

  __device__ void advance(uint32_t entries) { slot_ = ahead(entries); }

  /// Of the slot that many entries on.
  __device__ std::byte* data(uint32_t entries = 0) const {
    return arena_at(launch_.slots_offset + ahead(entries) * launch_.slot_bytes);
  }

 private:
  /// It stays inside the ring, even if a program holds more tiles than there are slots.
  __device__ uint32_t ahead(uint32_t entries) const {
    const uint32_t slot = slot_ + entries;
    return min(min(slot, slot - launch_.slots), launch_.slots - 1);
  }

  const Launch& launch_;
  uint32_t slot_;
};

/// Waits until an entry's slot is free. A barrier tells only two phases apart, so the stream must have got
/// within kQueueEntries of the entry. It has if the slot of an entry just before this one has been free.
template <class Watcher>
__device__ __forceinline__ void await_slot(const Launch& launch, uint32_t entry, Watcher& watch,
                                           uint32_t stream = 0) {
  watch.until(Obstacle::kSlot, local_memory().queues.streams[stream].released,
              entry - (stream == kVectorStream ? kQueueEntries : launch.slots));
}

/// Likewise for any entry.
template <class Watcher>
__device__ __forceinline__ void await_far_slot(const Launch& launch, uint32_t entry, Watcher& watch,
                                               uint32_t stream = 0) {
  constexpr uint32_t kNap = 8;  // entries
  const uint32_t& consumed = wide_queues().consumed[stream];
  watch.until(Obstacle::kSlot, [&] {
    const uint32_t before = ptx::load_relaxed_shared(consumed);
    const bool is_near = ptx::all(reached(before, entry + 1 - kQueueEntries));
    // The answer is used, so that the warp parks.
    return is_near || (ptx::all(local_memory().queues.streams[stream].released.try_wait(before + kNap)) &&
                       reached(ptx::load_relaxed_shared(consumed), entry + 1 - kQueueEntries));
  });
  await_slot(launch, entry, watch, stream);
}

}  // namespace headrace::gpu
