// The copies that a load unit has started and that have yet to land.
#pragma once

#include <cstdint>

#include "ptx/copy.cuh"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

template <bool kWide>
struct AwaitCopies {
  __device__ __forceinline__ void operator()() const {
    local_memory().queues.await_started_copies<kWide>();
    local_memory().queues.count_exit();
  }
};

/// One lane calls this before it first touches an entry's barrier, whose phase it must then complete.
__device__ __forceinline__ ptx::Mbarrier& start_entry(StreamQueues& queues, uint32_t entry) {
  ptx::store_relaxed_shared(queues.started[entry % kQueueEntries], entry);
  return queues.landed[entry];
}

/// The latest tiles that a unit has requested, one a lane. Requests beyond what fills the memory system
/// gain nothing, and every message between SMs queues behind them.
template <uint32_t kStreams>
class InFlight {
 public:
  /// The tile that must land before another is requested, if at most `most`, up to 32, may be on their way.
  struct Oldest {
    StreamQueues& queues;
    uint32_t entry;

    /// It may say no for a tile that landed long ago.
    __device__ __forceinline__ bool has_landed() const { return queues.landed.test(entry); }

    __device__ __forceinline__ void await(Watch<AwaitCopies<false>>& watch) const {
      // If a later entry has taken its place, the barrier's phase says nothing.
      watch.until(WaitReason::kCopy, [&] {
        return ptx::all(ptx::load_relaxed_shared(queues.started[entry % kQueueEntries]) != entry) ||
               queues.landed.try_wait(entry);
      });
    }
  };

  __device__ __forceinline__ Oldest oldest(uint32_t most) const {
    return {local_memory().queues.streams[kStreams == 1 ? 0 : ptx::from_lane(added_ - most, own_stream_)],
            ptx::from_lane(added_ - most, own_entry_)};
  }

  __device__ void add(uint32_t stream, uint32_t entry) {
    const bool own = lane_id() == added_++ % kWarpSize;
    own_stream_ = own ? stream : own_stream_;
    own_entry_ = own ? entry : own_entry_;
  }

 private:
  uint32_t added_ = 0;
  uint32_t own_stream_ = 0, own_entry_ = -kQueueEntries;
};

}  // namespace headrace::gpu
