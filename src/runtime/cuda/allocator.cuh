// The control unit's allocator of queue entries and slots.
#pragma once

#include <cstdint>

#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

/// An item for each stream. Indexing an array by a variable would move it out of registers.
template <class T, uint32_t kStreams>
class PerStream {
 public:
  __device__ T operator[](uint32_t stream) const { return stream == 0 ? items_[0] : items_[kStreams - 1]; }

  __device__ void set(uint32_t stream, T item) {
#pragma unroll
    for (uint32_t s = 0; s < kStreams; ++s) items_[s] = s == stream ? item : items_[s];
  }

 private:
  T items_[kStreams] = {};
};

/// Lane s tracks slot s, so one ballot finds all free slots and hands them to as many entries at once.
/// Entries that all the stream's warps have released are reclaimed only when the allocator runs out.
template <uint32_t kStreams>
class Allocator {
 public:
  __device__ explicit Allocator(const Launch& launch)
      : offset_(launch.slots_offset + lane_id() * launch.slot_bytes),
        holder_stream_(lane_id() < launch.slots ? kFree : kNoSlot) {}

  /// Allocates a stream's entries up to `end`. Those from `first_tile` on take a slot each.
  __device__ __forceinline__ void allocate(uint32_t stream, uint32_t first_tile, uint32_t end,
                                           Watch<NoExitHook>& watch) {
    StreamQueues& queues = local_memory().queues.streams[stream];
#pragma unroll 1
    for (uint32_t next = allocated_[stream].count; next != end; next = allocated_[stream].count) {
      const uint32_t places = reached(next, first_tile) ? 0 : first_tile - next;
      const uint32_t room = min(end - next, kQueueEntries - (next - reclaimed_[stream]));
      const uint32_t free_slots = ptx::ballot(holder_stream_ == kFree);
      const uint32_t count = min(room, places + __popc(free_slots));
      if (count == 0) {
        reclaim(watch);
        continue;
      }
      if (const uint32_t own = places + ptx::rank_in(free_slots); holder_stream_ == kFree && own < count) {
        holder_stream_ = stream;
        holder_entry_ = next + own;
        queues.slot_offsets[holder_entry_ % kQueueEntries] = offset_;
      }
      allocated_.set(stream, allocated_[stream].plus(count));
      queues.allocated.publish(allocated_[stream]);
    }
  }

 private:
  static constexpr uint32_t kFree = kStreams, kNoSlot = kStreams + 1;

  /// Takes back every entry that has been released, after waiting for one.
  __device__ __forceinline__ void reclaim(Watch<NoExitHook>& watch) {
    watch.until(WaitReason::kSlot, [&] {
      uint32_t found = 0;
#pragma unroll
      for (uint32_t stream = 0; stream < kStreams; ++stream) {
        BarrierRing<kQueueEntries>& released = local_memory().queues.streams[stream].released;
        const uint32_t oldest = reclaimed_[stream];
        // With two streams, parking on one would leave the other's releases unseen.
        if (kStreams == 1 && !ptx::all(released.try_wait(oldest))) return false;
        // Lane i looks at the i-th oldest. Warps release in order, so those that are done come first.
        const uint32_t done = ptx::lanes_before_first(!released.test(oldest + lane_id()));
        reclaimed_.set(stream, oldest + done);
        if (holder_stream_ == stream && holder_entry_ - oldest < done) holder_stream_ = kFree;
        found += done;
      }
      return found != 0;
    });
  }

  PerStream<Tally, kStreams> allocated_;
  PerStream<uint32_t, kStreams> reclaimed_;
  uint32_t offset_;  // of this lane's slot
  uint32_t holder_stream_, holder_entry_ = 0;
};

}  // namespace headrace::gpu
