// A wide core has no allocator. Every entry takes the next slot of a ring, which is free once the entry one
// lap earlier has been released. So whoever fills a slot waits for it directly, and the cores of a cluster,
// whose queues match, give a tile the same slot. The vector stream of a split core uses no slots.
#pragma once

#include <cstdint>

#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

class RingCursor {
 public:
  __device__ explicit RingCursor(const Launch& launch, uint32_t slot = 0) : launch_(launch), slot_(slot) {}

  __device__ void advance(uint32_t entries) { slot_ = ahead(entries); }

  /// The address of the slot that is `entries` ahead.
  __device__ std::byte* data(uint32_t entries = 0) const {
    return arena_at(launch_.slots_offset + ahead(entries) * launch_.slot_bytes);
  }

 private:
  friend class RingWalk;

  /// The result stays inside the ring, even if a program holds more tiles than there are slots.
  __device__ uint32_t ahead(uint32_t entries) const {
    const uint32_t slot = slot_ + entries;
    return min(min(slot, slot - launch_.slots), launch_.slots - 1);
  }

  const Launch& launch_;
  uint32_t slot_;
};

/// Gives the slots one after another, from a cursor's on. That takes three instructions of the uniform
/// datapath for each.
class RingWalk {
 public:
  __device__ __forceinline__ explicit RingWalk(const RingCursor& cursor)
      : bytes_(cursor.launch_.slot_bytes),
        begin_(ptx::from_lane(0, ptx::shared_address(arena_at(cursor.launch_.slots_offset)))),
        end_(begin_ + cursor.launch_.slots * bytes_),
        at_(begin_ + cursor.slot_ * bytes_) {}

  __device__ __forceinline__ std::byte* next() {
    const uint32_t slot = at_;
    at_ = at_ + bytes_ == end_ ? begin_ : at_ + bytes_;
    return ptx::shared_pointer<std::byte>(slot);
  }

 private:
  uint32_t bytes_, begin_, end_, at_;
};

/// Waits until an entry's slot is free. An mbarrier tells only two phases apart, so the stream must be within
/// kQueueEntries of the entry. That holds once the caller has waited for an entry shortly before it.
template <class Watcher>
__device__ __forceinline__ void await_slot(const Launch& launch, uint32_t entry, Watcher& watch,
                                           uint32_t stream = 0) {
  watch.until(WaitReason::kSlot, local_memory().queues.streams[stream].released,
              entry - (stream == kVectorStream ? kQueueEntries : launch.slots));
}

/// As await_slot(), for an entry that may be any distance ahead of the stream.
template <class Watcher>
__device__ __forceinline__ void await_far_slot(const Launch& launch, uint32_t entry, Watcher& watch,
                                               uint32_t stream = 0) {
  constexpr uint32_t kParkAhead = 8;  // entries
  const uint32_t& consumed = wide_queues().consumed[stream];
  watch.until(WaitReason::kSlot, [&] {
    const uint32_t before = ptx::load_relaxed_shared(consumed);
    const bool is_near = ptx::all(reached(before, entry + 1 - kQueueEntries));
    // try_wait parks the warp only if its result is used.
    return is_near ||
           (ptx::all(local_memory().queues.streams[stream].released.try_wait(before + kParkAhead)) &&
            reached(ptx::load_relaxed_shared(consumed), entry + 1 - kQueueEntries));
  });
  await_slot(launch, entry, watch, stream);
}

}  // namespace headrace::gpu
