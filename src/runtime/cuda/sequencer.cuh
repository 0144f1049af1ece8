// The part that both kinds of control unit share: fetching, registers and control µops.
#pragma once

#include <cstdint>

#include "isa/control.h"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

/// Lane i of a warp holds register i, and each lane may read a different register. The lanes beyond the
/// program's registers hold the state of claims, which therefore costs no hardware register.
class WarpRegisters {
 public:
  static constexpr uint32_t kClaimPc = kRegisters;
  static constexpr uint32_t kMessages = kClaimPc + 1;  // for each stream: its mailbox's messages so far
  static constexpr uint32_t kCursor =
      kMessages + kMaxStreams;  // for each stream: its first group with tasks left

  /// Zeroes the program's registers, and keeps the state of claims.
  __device__ void clear() { own_ = lane_id() < kRegisters ? 0 : own_; }

  __device__ int32_t get(uint32_t index) const { return ptx::from_lane(index, own_); }
  __device__ void set(uint32_t index, int32_t value) { own_ = lane_id() == index ? value : own_; }

 private:
  int32_t own_ = 0;
};

/// Returns the pc that follows the `claim` at `pc`, which is in the unit's own section or ends a task.
template <class Unit>
__device__ __forceinline__ uint32_t next_claimed(Unit& unit, WarpRegisters& registers, uint32_t step,
                                                 uint32_t pc, uint32_t pool) {
  if constexpr (requires { unit.claim(step, pool, true); }) {
    const bool is_first = pc < kFirstTaskPc;
    if (is_first) registers.set(WarpRegisters::kClaimPc, static_cast<int32_t>(pc));
    registers.clear();
    pc = unit.claim(step, pool, is_first);
  }
  return pc != kNoTask ? pc : registers.get(WarpRegisters::kClaimPc) + 1;
}

/// Runs the `size` µops from `first` in `code`, for all the steps of a launch. `unit` has
///   uint32_t issue(step, pc, uop)   for all but control µops; returns how many it took, from that one on
///   void end_step(step)
/// and in a wide core
///   uint32_t claim(step, pool, is_first)   returns the pc of its next task, or kNoTask
/// It may also have
///   void before_read()              which comes before it reads a tensor
template <class Watcher, class Unit>
__device__ __forceinline__ void sequence(const Core& core, const Table<Uop>& code, uint32_t first,
                                         uint32_t size, WarpRegisters& registers, Watcher& watch,
                                         Unit& unit) {
  // A unit whose waits are all short would not otherwise see the launch end. Closing a step already checks
  // for a cancellation, so only a step that is far too long needs to read host memory.
  constexpr uint32_t kBusyCycles = 8 * kCheckCycles, kChecksBeforeHost = 32;
  uint32_t checked = cuda::ptx::get_sreg_clock(), checks = 0;
  constexpr bool kClaims = requires { unit.claim(0U, 0U, true); };

  uint32_t step = core.first_step, pc = 0;
  if (core.launch.steps == 0) return;
  while (true) {
    watch.at(step, pc);
    int32_t distance = 1;
    if (pc == size) {
      unit.end_step(step++);
      if (step == core.launch.first_step + core.launch.steps || core.launch.step_counts != nullptr) return;
      kClaims ? registers.clear() : void(registers = {});
      checks = 0;
      distance = -static_cast<int32_t>(size);
    } else if (const Uop uop = core.uop_at<kClaims>(code, first, pc); uop.kind() != UopKind::kControl) {
      pc += unit.issue(step, pc, uop);
      continue;
    } else if (uop.opcode == Opcode::kRead) {
      const ControlFields& read = uop.control;
      const LinkedTensor table = core.tensors[read.table];
      const int64_t row = int64_t{read.row} + registers.get(read.src);
      if (row < 0 || row >= table.layout.rows) watch.fault(WaitReason::kBadAddress);
      if constexpr (requires { unit.before_read(); }) unit.before_read();
      registers.set(read.dst, element_of(table, step, static_cast<uint32_t>(row), read.col));
    } else if (kClaims && uop.opcode == Opcode::kClaim) {
      pc = next_claimed(unit, registers, step, pc, uop.control.immediate);
      continue;
    } else {
      distance = run_control(uop.opcode, uop.control, registers);
    }
    pc += distance;
    if (distance > 0 || ptx::all(cuda::ptx::get_sreg_clock() - checked < kBusyCycles)) continue;
    checked = cuda::ptx::get_sreg_clock();
    watch.check(size == 0 ? WaitReason::kNothing : WaitReason::kLoop, ++checks % kChecksBeforeHost == 0);
  }
}

}  // namespace headrace::gpu
