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
    if constexpr (kWide) wide_queues().count_exit();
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
  /// Waits until fewer than `most` tiles, at most 32, are on their way.
  __device__ __forceinline__ void make_room(uint32_t most, Watch<AwaitCopies<false>>& watch) {
#pragma unroll 1
    for (; added_ - landed_ >= most; ++landed_) {
      StreamQueues& queues =
          local_memory().queues.streams[kStreams == 1 ? 0 : ptx::from_lane(landed_, own_stream_)];
      const uint32_t entry = ptx::from_lane(landed_, own_entry_);
      // If a later entry reuses the barrier, its phase means nothing here, but this entry has landed.
      watch.until(WaitReason::kCopy, [&] {
        return ptx::all(ptx::load_relaxed_shared(queues.started[entry % kQueueEntries]) != entry) ||
               queues.landed.try_wait(entry);
      });
    }
  }

  __device__ void add(uint32_t stream, uint32_t entry) {
    const bool own = lane_id() == added_++ % kWarpSize;
    own_stream_ = own ? stream : own_stream_;
    own_entry_ = own ? entry : own_entry_;
  }

 private:
  uint32_t added_ = 0, landed_ = 0;
  uint32_t own_stream_ = 0, own_entry_ = 0;
};

}  // namespace headrace::gpu
