// Every wait in the kernel goes through a Watch, which gives it a deadline and lets it see the launch end.
#pragma once

#include <cstdint>
#include <cuda/atomic>
#include <cuda/ptx>
#include <cuda/std/type_traits>

#include "ptx/cluster.cuh"
#include "runtime/cuda/core.cuh"

namespace headrace::gpu {

using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;
using HostWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;

/// A word that other cores write. With several ranks, those may be on another card.
template <class Build>
using SharedWord = cuda::std::conditional_t<Build::kHasRanks, HostWord, DeviceWord>;

/// All lanes of a warp call these methods together. If the launch ends early, the warp records what it was
/// doing, calls the ExitHook and exits, so no caller has a failure to handle. An ExitHook may also have
///   before_exit()  which is called before the warp records anything
///   may_exit()     until which the warp keeps waiting. Once it holds, the wait gets one more try.
template <class ExitHook>
class Watch {
 public:
  __device__ Watch(const Launch& launch, uint32_t unit, ExitHook exit_hook = {})
      : launch_(launch), unit_(unit), exit_hook_(exit_hook) {}

  __device__ void at(uint32_t step, uint32_t pc) {
    step_ = step;
    pc_ = pc;
  }

  /// Spins until `ready` holds in every lane. `reason` and `seen` are read after it, for the report.
  /// An idle unit (WaitReason::kNothing) has no deadline.
  template <class Ready>
  __device__ __forceinline__ void until(const WaitReason& reason, Ready ready, const int32_t& seen = 0,
                                        int32_t wanted = 0) {
    uint32_t began = cuda::ptx::get_sreg_clock(), periods = 0;
    bool may_exit = !kHookDelaysExit;
#pragma unroll 1
    while (!ptx::all(ready())) {
      const uint32_t now = cuda::ptx::get_sreg_clock();
      if (ptx::all(now - began < kCheckCycles)) continue;
      began = now;
      if (reason != WaitReason::kNothing) periods += 1;
      // Reads of host memory queue behind each other, so only a wait that is far too long makes them.
      const Ending ending =
          periods > launch_.deadline_periods ? Ending::kDeadline : read_ending(periods % 256 == 255);
      if (ending != Ending::kRunning && may_exit) leave(ending, reason, seen, wanted);
      if constexpr (kHookDelaysExit) may_exit = ExitHook::may_exit();
    }
  }

  /// The first try is kept clear of the loop's set-up, since it usually succeeds.
  template <uint32_t kSize>
  __device__ __forceinline__ void until(WaitReason reason, BarrierRing<kSize>& ring, uint32_t item) {
    if (!ptx::all(ring.try_wait(item))) until(reason, [&] { return ring.try_wait(item); });
  }

  /// Returns the count, which may be past the target.
  __device__ __forceinline__ uint32_t until(WaitReason reason, EventCount& count, uint32_t target) {
    uint32_t seen = 0;
    until(reason, [&] { return reached(seen = count.poll(target), target); });
    return seen;
  }

  /// For a unit that is busy rather than waiting. A read of host memory takes microseconds.
  __device__ __forceinline__ void check(WaitReason doing, bool from_host) {
    const Ending ending = read_ending(from_host);
    if (ending != Ending::kRunning) leave(ending, doing, 0, 0);
  }

  [[noreturn]] __device__ __forceinline__ void fault(WaitReason what, int32_t seen = 0, int32_t wanted = 0) {
    leave(Ending::kFault, what, seen, wanted);
  }

 private:
  static constexpr bool kHookDelaysExit = requires { ExitHook::may_exit(); };

  __device__ __forceinline__ Ending read_ending(bool from_host) const {
    uint32_t& word = from_host ? launch_.host->cancel : launch_.status->ending;
    return static_cast<Ending>(ptx::from_lane(0, HostWord(word).load(cuda::memory_order_relaxed)));
  }

  [[noreturn]] __device__ __forceinline__ void leave(Ending ending, WaitReason reason, int32_t seen,
                                                     int32_t wanted) {
    if constexpr (requires { ExitHook::before_exit(); }) ExitHook::before_exit();
    report_and_exit(launch_, unit_, {reason, pc_, step_, seen, wanted}, ending, exit_hook_);
  }

  /// The first unit to get here sets the launch's ending, on every rank. The function is not inlined, since a
  /// copy at every wait would crowd the instruction cache, and it never returns, since that would cost
  /// spills.
  [[noreturn]] __device__ __noinline__ static void report_and_exit(const Launch& launch, uint32_t unit,
                                                                   UnitRecord record, Ending ending,
                                                                   ExitHook exit_hook) {
    ptx::as_one([&] {
      launch.records[blockIdx.x * kUnitsPerCore + unit] = record;
      if (atomicCAS_system(&launch.status->ending, 0, static_cast<uint32_t>(ending)) != 0) return;
      HostWord(launch.host->ended_early).store(1, cuda::memory_order_relaxed);
#pragma unroll 1
      for (uint32_t rank = 0; rank < launch.peers.ranks; ++rank)
        atomicCAS_system(&launch.peers.statuses->on[rank]->ending, 0, static_cast<uint32_t>(ending));
    });
    exit_hook();
    ptx::exit();
  }

  const Launch& launch_;
  uint32_t unit_;
  ExitHook exit_hook_;
  uint32_t step_ = 0, pc_ = 0;
};

/// How many of a rank's store units have passed the end of a step, once the one before `step` has closed.
__device__ __forceinline__ uint32_t closings_before(uint32_t step, uint32_t streams) {
  return step * gridDim.x * streams;
}

/// Acquires from the release in StoreUnit::close_step.
template <class Build, class Watcher>
__device__ __forceinline__ void await_closing(const Launch& launch, uint32_t step, Watcher& watch) {
  watch.until(WaitReason::kPreviousStep, [&] {
    const SharedWord<Build> count(Build::kHasRanks ? launch.status->rank_closings : launch.status->closings);
    return reached(count.load(cuda::memory_order_acquire),
                   Build::kHasRanks ? step * launch.peers.ranks : closings_before(step, Build::kStreams));
  });
}

/// Acquires from the stores that signal a plane's counter in a step.
template <class Build, class Watcher>
__device__ __forceinline__ void await_counter(const LinkedDependency& dependency, uint32_t plane,
                                              uint32_t step, Watcher& watch) {
  const auto signals = static_cast<int32_t>(dependency.signals);
  int32_t seen = 0;
  const auto is_complete = [&] {
    const SharedWord<Build> counter(dependency.counters[plane * kCounterStride]);
    seen = static_cast<int32_t>(counter.load(cuda::memory_order_acquire) - step * signals);
    return seen >= signals;
  };
  watch.until(WaitReason::kCounter, is_complete, seen, signals);
}

/// Keeps the block alive until the other core of its cluster can no longer write to its shared memory.
struct AwaitCluster {
  __device__ __forceinline__ void operator()() const {
    if (cuda::ptx::get_sreg_cluster_nctarank() != 1) ptx::cluster_sync();
  }
};

struct NoExitHook {
  __device__ void operator()() const {}
};

}  // namespace headrace::gpu
