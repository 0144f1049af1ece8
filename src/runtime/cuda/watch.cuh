// Every wait in the kernel goes through a Watch, which gives it a deadline and lets it see the launch end.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>

#include "runtime/cuda/core.cuh"

namespace headrace::gpu {

using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;
using HostWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;

/// Reads of host memory take microseconds and queue behind each other, so the whole grid makes only one
/// a millisecond.
__device__ __forceinline__ bool host_has_cancelled(const Launch& launch) {
  const auto now_ms = static_cast<uint32_t>(cuda::ptx::get_sreg_globaltimer() >> 20);
  const DeviceWord asked_ms(launch.status->host_asked_ms);
  return asked_ms.load(cuda::memory_order_relaxed) != now_ms &&
         asked_ms.exchange(now_ms, cuda::memory_order_relaxed) != now_ms &&
         HostWord(launch.host->cancel).load(cuda::memory_order_relaxed) != 0;
}

/// Ends the launch if `why` gives a reason or the host has cancelled it; the first reason stands. Says
/// whether it has ended, and if so leaves the unit's record. It is a call so that each of the kernel's
/// waits is a few instructions long.
__device__ __noinline__ inline bool check_launch(const Launch& launch, Ending why, uint32_t unit,
                                                 UnitRecord record) {
  bool ended = false;
  if (lane_id() == 0) {
    const DeviceWord ending(launch.status->ending);
    if (why == Ending::kRunning && host_has_cancelled(launch)) why = Ending::kCancelled;
    auto found = static_cast<uint32_t>(Ending::kRunning);
    if (why != Ending::kRunning &&
        ending.compare_exchange_strong(found, static_cast<uint32_t>(why), cuda::memory_order_relaxed)) {
      HostWord(launch.host->ended_early).store(1, cuda::memory_order_relaxed);
    }
    ended = ending.load(cuda::memory_order_relaxed) != static_cast<uint32_t>(Ending::kRunning);
    if (ended) launch.records[blockIdx.x * kUnitsPerCore + unit] = record;
  }
  return __any_sync(kAllLanes, ended);
}

/// A warp's watch. All lanes call its methods together, and get the same answer.
class Watch {
 public:
  __device__ Watch(const Launch& launch, uint32_t unit) : launch_(launch), unit_(unit) {}

  __device__ void at(uint32_t step, uint32_t pc) {
    step_ = step;
    pc_ = pc;
  }

  /// Once true, the warp has given its record, and must neither wait nor signal again.
  __device__ bool stopped() const { return stopped_; }

  /// Spins until `ready` holds in every lane, and returns true, or until the launch ends. An idle unit
  /// (Obstacle::kNothing) has no deadline. `seen` is read afterwards, so `ready` may update it.
  template <class Ready>
  __device__ __forceinline__ bool until(Obstacle obstacle, Ready ready, const int32_t& seen = 0,
                                        int32_t wanted = 0) {
    if (stopped_) return false;
    uint32_t began = clock_now(), periods = 0;
#pragma unroll 1
    while (!__all_sync(kAllLanes, ready())) {
      if (__all_sync(kAllLanes, clock_now() - began < kCheckCycles)) [[likely]] {
        continue;
      }
      began = clock_now();
      const bool late = obstacle != Obstacle::kNothing && ++periods > launch_.deadline_periods;
      if (check(late ? Ending::kDeadline : Ending::kRunning, {obstacle, pc_, step_, seen, wanted}))
        return false;
    }
    return true;
  }

  __device__ __forceinline__ bool until(Obstacle obstacle, EventCount& count, uint32_t target) {
    return until(obstacle, [&] { return count.poll(target); });
  }

  /// For a unit that is busy rather than waiting: says whether the launch has ended.
  __device__ __forceinline__ bool interrupted(Obstacle doing) {
    return stopped_ || check(Ending::kRunning, {doing, pc_, step_});
  }

  __device__ __forceinline__ void fault(Obstacle what, int32_t seen = 0, int32_t wanted = 0) {
    if (!stopped_) check(Ending::kFault, {what, pc_, step_, seen, wanted});
  }

 private:
  __device__ static uint32_t clock_now() { return cuda::ptx::get_sreg_clock(); }

  __device__ __forceinline__ bool check(Ending why, const UnitRecord& record) {
    stopped_ = check_launch(launch_, why, unit_, record);
    return stopped_;
  }

  const Launch& launch_;
  uint32_t unit_;
  uint32_t step_ = 0, pc_ = 0;
  bool stopped_ = false;
};

}  // namespace headrace::gpu
