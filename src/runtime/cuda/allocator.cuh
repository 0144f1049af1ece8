// The control unit's allocator of queue entries and slots.
#pragma once

#include <cstdint>

#include "ptx/cluster.cuh"
#include "runtime/cuda/build.cuh"
#include "runtime/cuda/in_flight.cuh"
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

/// Lane s keeps slot s. One vote finds all the free ones, and they go to as many entries at once. Entries
/// are taken back only when there is a need, once the stream's warps have all released them.
///
/// A wide core hands its slots out round a ring. So the cores of a cluster, whose queues match, give a tile
/// the same slot.
template <class Build>
class Allocator {
  static constexpr uint32_t kStreams = Build::kStreams;

 public:
  __device__ explicit Allocator(const Launch& launch)
      : launch_(launch),
        offset_(launch.slots_offset + lane_id() * launch.slot_bytes),
        holder_stream_(lane_id() < launch.slots ? kFree : kNoSlot) {}

  /// Allocates a stream's entries up to `end`. Those from `first_tile` on take a slot each, and if they are
  /// `results`, are the handler's at once.
  template <class Watcher>
  __device__ __forceinline__ void allocate(uint32_t stream, uint32_t first_tile, uint32_t end, bool results,
                                           Watcher& watch) {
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
      if (const uint32_t own = places + rank_among(free_slots); holder_stream_ == kFree && own < count) {
        holder_stream_ = stream;
        holder_entry_ = next + own;
        queues.slot_offsets[holder_entry_ % kQueueEntries] = offset_;
        if (Build::kWide && results) start_entry(queues, holder_entry_).arrive();
      }
      allocated_.set(stream, allocated_[stream].plus(count));
      if constexpr (Build::kWide) turn_ring(count - min(count, places));
      queues.allocated.publish(allocated_[stream]);
    }
  }

 private:
  static constexpr uint32_t kFree = kStreams, kNoSlot = kStreams + 1;

  __device__ uint32_t rank_among(uint32_t free_slots) const {
    if (!Build::kWide) return ptx::rank_in(free_slots);
    return lane_id() - next_slot_ + (lane_id() < next_slot_ ? launch_.slots : 0);
  }

  __device__ __forceinline__ void turn_ring(uint32_t slots) {
    next_slot_ += slots;
    if (next_slot_ >= launch_.slots) next_slot_ -= launch_.slots;
    if (launch_.cluster == 1) return;
    ptx::fence_shared_for_copies();  // after the accesses to those slots' last tiles, and before the peer's
                                     // copies
    ptx::as_one([&] {
      ptx::store_to_block(ptx::cluster_rank() ^ 1, local_memory().queues.peer_allocated(),
                          allocated_[0].count);
    });
  }

  /// Takes back every entry that has been released, after waiting for one.
  template <class Watcher>
  __device__ __forceinline__ void reclaim(Watcher& watch) {
    watch.until(Obstacle::kSlot, [&] {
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

  const Launch& launch_;
  uint32_t next_slot_ = 0;  // of the ring
  PerStream<Tally, kStreams> allocated_;
  PerStream<uint32_t, kStreams> reclaimed_;
  uint32_t offset_;  // of this lane's slot
  uint32_t holder_stream_, holder_entry_ = 0;
};

}  // namespace headrace::gpu
