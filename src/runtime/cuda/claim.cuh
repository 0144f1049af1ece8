// The control unit's search of a pool; isa/pool.h has the rules. Each lane looks at one group of tasks.
#pragma once

#include <cstdint>

#include "runtime/cuda/sequencer.cuh"

namespace headrace::gpu {

template <uint32_t kStreams>
class Claims {
 public:
  __device__ Claims(const LinkedPools& pools, WarpRegisters& state, uint32_t step, uint32_t pool)
      : pools_(pools), state_(state), step_(step), pool_(pool) {}

  __device__ __forceinline__ void open() {
#pragma unroll
    for (uint32_t stream = 0; stream < kStreams; ++stream)
      state_.set(WarpRegisters::kCursor + stream, static_cast<int32_t>(bound(stream)));
  }

  /// Posts a task to a stream and returns its memory section's pc. An empty pool posts kNoTask to all.
  template <class Watcher>
  __device__ __forceinline__ uint32_t next(Watcher& watch) {
    uint32_t pc = kNoTask;
    watch.until(WaitReason::kTask, [&] {
      bool is_empty = true;
#pragma unroll 1
      for (uint32_t stream = 0; stream < kStreams && pc == kNoTask; ++stream) {
        if (cursor(stream) == ptx::from_lane(0, bound(stream + 1))) continue;
        is_empty = false;
        if (wants_task(stream)) pc = search(stream);
      }
      return is_empty || pc != kNoTask;
    });
#pragma unroll 1
    for (uint32_t stream = 0; stream < kStreams && pc == kNoTask; ++stream) {
      watch.until(WaitReason::kTask, wide_queues().tasks[stream].taken, messages(stream) - 1);
      post(stream, kNoTask);
    }
    return pc;
  }

 private:
  __device__ uint32_t bound(uint32_t stream) const {
    return __ldg(pools_.bounds + pool_ * kMaxStreams + stream);
  }
  __device__ uint32_t cursor(uint32_t stream) const { return state_.get(WarpRegisters::kCursor + stream); }
  __device__ uint32_t messages(uint32_t stream) const {
    return state_.get(WarpRegisters::kMessages + stream);
  }

  __device__ DeviceWord tickets(uint32_t group, uint32_t step) const {
    return DeviceWord(pools_.tickets[step % 2 * pools_.group_count + group]);
  }

  /// Whether the stream has taken its last message. If not, the warp parks briefly.
  __device__ bool wants_task(uint32_t stream) const {
    return ptx::all(wide_queues().tasks[stream].taken.try_wait(messages(stream) - 1));
  }

  __device__ __forceinline__ void post(uint32_t stream, uint32_t pc) {
    Mailbox& mailbox = wide_queues().tasks[stream];
    ptx::as_one([&] {
      mailbox.pc = pc;
      mailbox.posted[0].arrive();
    });
    state_.set(WarpRegisters::kMessages + stream, static_cast<int32_t>(messages(stream) + 1));
  }

  /// The loads are relaxed, since the task's own loads wait for the counters again.
  __device__ __forceinline__ bool has_fired(const LinkedGroup& group) const {
    bool fired = true;
#pragma unroll
    for (const LinkedGroup::Wait wait : group.waits) {
      const uint32_t count = DeviceWord(pools_.counters[wait.counter]).load(cuda::memory_order_relaxed);
      fired &= wait.signals == 0 || reached(count, (step_ + 1) * wait.signals);
    }
    return fired;
  }

  /// Tries the first ready group. If other cores empty it first, skips as many ready tasks as this core's
  /// number, so that cores which arrive together spread out.
  __device__ __forceinline__ uint32_t search(uint32_t stream) {
    const uint32_t end = ptx::from_lane(0, bound(stream + 1));
    uint32_t skip = 0;
#pragma unroll 1
    for (uint32_t first = cursor(stream); first < end;) {
      const uint32_t number = min(first + lane_id(), end - 1);
      const LinkedGroup& group = pools_.groups[number];
      const uint32_t count = group.count, taken = tickets(number, step_).load(cuda::memory_order_relaxed);
      const bool fired = has_fired(group), is_open = first + lane_id() < end && taken < count;
      if (first == cursor(stream))
        state_.set(WarpRegisters::kCursor + stream, min(first + ptx::lanes_before_first(is_open), end));

      const uint32_t so_far = ptx::running_sum(is_open && fired ? count - taken : 0);
      const uint32_t ready = ptx::from_lane(kWarpSize - 1, so_far);
      if (ready == 0) {
        first = max(first + kWarpSize, cursor(stream));
        continue;
      }
      const uint32_t pc = try_group(stream, first + ptx::lanes_before_first(so_far > skip % ready));
      if (pc != kNoTask) return pc;
      skip = blockIdx.x;
    }
    return kNoTask;
  }

  __device__ __forceinline__ uint32_t try_group(uint32_t stream, uint32_t number) {
    const LinkedGroup& group = pools_.groups[number];
    uint32_t ticket = 0;
    if (lane_id() == 0) {
      ticket = tickets(number, step_).fetch_add(1, cuda::memory_order_relaxed);
      // Resets the next step's count. Closing this step publishes that before any core claims again.
      if (ticket == 0) tickets(number, step_ + 1).store(0, cuda::memory_order_relaxed);
    }
    __syncwarp();
    ticket = ptx::from_lane(0, ticket);
    if (ptx::all(ticket >= group.count)) return kNoTask;
    const uint2 starts = __ldg(reinterpret_cast<const uint2*>(pools_.starts) + group.first + ticket);
    post(stream, starts.y);
    return ptx::from_lane(0, starts.x);
  }

  const LinkedPools& pools_;
  WarpRegisters& state_;
  uint32_t step_, pool_;
};

}  // namespace headrace::gpu
