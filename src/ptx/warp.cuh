// What the lanes of a converged warp do together.
//
// A loop that the compiler cannot prove converged costs some 60 cycles more an iteration, and that spreads to
// every loop around it. So conditions come from votes, and code for some lanes only ends in __syncwarp(),
// which keeps it from sharing a join with a branch of the whole warp. The SASS then has no BRA.DIV.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace headrace::ptx {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ uint32_t lane_id() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ bool all(bool vote) { return __all_sync(kAllLanes, vote) != 0; }
__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

/// `lane` is taken modulo the warp's size.
template <class T>
__device__ __forceinline__ T from_lane(uint32_t lane, T value) {
  return __shfl_sync(kAllLanes, value, static_cast<int>(lane));
}

/// The assembler keeps the result in a register, where it would work a cheap value out anew at each use.
__device__ __forceinline__ uint32_t kept(uint32_t value) { return from_lane(lane_id(), value); }

/// The first lane that votes true, or kWarpSize.
__device__ __forceinline__ uint32_t lanes_before_first(bool vote) {
  const uint32_t lanes = ballot(vote);
  return __popc(~lanes & (lanes - 1));
}

/// How many of `lanes` come before this one.
__device__ __forceinline__ uint32_t rank_in(uint32_t lanes) {
  return __popc(lanes & ((1U << lane_id()) - 1));
}

/// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T running_sum(T value) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += earlier;
  }
  return value;
}

/// True in one lane. The compiler knows that, and issues a copy under it directly.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// Calls `act` in one lane, after all that the others have done and before all that they go on to do.
template <class Act>
__device__ __forceinline__ void as_one(Act act) {
  __syncwarp();
  if (elect_one()) act();
  __syncwarp();
}

[[noreturn]] __device__ __forceinline__ void exit() {
  asm volatile("exit;");
  __builtin_unreachable();
}

}  // namespace headrace::ptx
