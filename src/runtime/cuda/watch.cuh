// Every wait in the kernel goes through a Watch, which gives it a deadline and lets it see the launch end.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>

#include "runtime/cuda/core.cuh"

namespace headrace::gpu {

using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;
using HostWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;

/// A warp's watch. All lanes call its methods together, and get the same answer. A wait returns false if
/// the watch has stopped. Its unit must then start nothing more and leave, and the watch reports as it goes.
class Watch {
 public:
  __device__ Watch(const Launch& launch, uint32_t unit) : launch_(launch), unit_(unit) {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// Of all the reasons for which units stop, the first to get here is the launch's.
  __device__ __forceinline__ ~Watch() {
    if (!stopped() || lane_id() != 0) return;
    launch_.records[blockIdx.x * kUnitsPerCore + unit_] = {static_cast<Obstacle>(stop_ >> 8), pc_, step_,
                                                           seen_, wanted_};
    uint32_t running = 0;
    if (DeviceWord(launch_.status->ending)
            .compare_exchange_strong(running, stop_ & 0xFF, cuda::memory_order_relaxed)) {
      HostWord(launch_.host->ended_early).store(1, cuda::memory_order_relaxed);
    }
  }

  __device__ void at(uint32_t step, uint32_t pc) {
    step_ = step;
    pc_ = pc;
  }

  __device__ bool stopped() const { return stop_ != 0; }

  /// Spins until `ready` holds in every lane. An idle unit (Obstacle::kNothing) has no deadline.
  template <class Ready>
  __device__ __forceinline__ bool until(Obstacle obstacle, Ready ready) {
    uint32_t began = cuda::ptx::get_sreg_clock(), periods = 0;
#pragma unroll 1
    while (!stopped()) {
      if (__all_sync(kAllLanes, ready())) return true;
      const uint32_t now = cuda::ptx::get_sreg_clock();
      if (__all_sync(kAllLanes, now - began < kCheckCycles)) continue;
      began = now;
      if (obstacle != Obstacle::kNothing) periods += 1;
      // Reads of host memory queue behind each other, so only a wait that is far too long makes them.
      const uint32_t ending = read_ending(periods % 256 == 255);
      stop(periods > launch_.deadline_periods ? static_cast<uint32_t>(Ending::kDeadline) : ending, obstacle);
    }
    return false;
  }

  /// A wait that is likely to be over at the first try, which may succeed even after a stop.
  template <class Ready>
  __device__ __forceinline__ bool soon(Obstacle obstacle, Ready ready) {
    if (__all_sync(kAllLanes, ready())) [[likely]] {
      return true;
    }
    return until(obstacle, ready);
  }

  template <uint32_t kSize>
  __device__ __forceinline__ bool until(Obstacle obstacle, BarrierRing<kSize>& ring, uint32_t item) {
    return soon(obstacle, [&] { return ring.try_wait(item); });
  }

  __device__ __forceinline__ bool until(Obstacle obstacle, EventCount& count, uint32_t target) {
    return until(obstacle, [&] { return count.poll(target); });
  }

  /// Until `count()` is at least `wanted`. The report says how far it got.
  template <class Count>
  __device__ __forceinline__ bool until_count(Obstacle obstacle, Count count, int32_t wanted) {
    int32_t seen = 0;
    if (stopped()) return false;
    if (until(obstacle, [&] { return (seen = count()) >= wanted; })) return true;
    seen_ = seen;
    wanted_ = wanted;
    return false;
  }

  /// For a unit that is busy rather than waiting. It reads host memory, which takes microseconds.
  __device__ __forceinline__ bool interrupted(Obstacle doing) {
    if (!stopped()) stop(max(read_ending(false), read_ending(true)), doing);
    return stopped();
  }

  __device__ __forceinline__ void fault(Obstacle what, int32_t seen = 0, int32_t wanted = 0) {
    if (stopped()) return;
    stop(static_cast<uint32_t>(Ending::kFault), what);
    seen_ = seen;
    wanted_ = wanted;
  }

 private:
  __device__ __forceinline__ uint32_t read_ending(bool from_host) const {
    uint32_t& word = from_host ? launch_.host->cancel : launch_.status->ending;
    return __shfl_sync(kAllLanes, HostWord(word).load(cuda::memory_order_relaxed), 0);
  }

  __device__ void stop(uint32_t ending, Obstacle obstacle) {
    stop_ = ending == 0 ? 0 : ending | static_cast<uint32_t>(obstacle) << 8;
  }

  const Launch& launch_;
  uint32_t unit_;
  uint32_t step_ = 0, pc_ = 0;
  uint32_t stop_ = 0;  // the Ending, and above it the Obstacle; zero while running
  int32_t seen_ = 0, wanted_ = 0;
};

}  // namespace headrace::gpu
