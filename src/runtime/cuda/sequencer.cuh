// The part that both kinds of control unit share: fetching, registers and control µops.
#pragma once

#include <cstdint>

#include "isa/control.h"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

/// Lane i of a warp holds register i.
class WarpRegisters {
 public:
  __device__ int32_t get(uint32_t index) const { return __shfl_sync(kAllLanes, own_, index); }
  __device__ void set(uint32_t index, int32_t value) { own_ = lane_id() == index ? value : own_; }

 private:
  int32_t own_ = 0;
};

/// Runs a stream for all the steps of a launch, handing all but its control µops to `unit`:
///   bool issue(step, pc, uop), bool end_step(step)   false ends the stream
///   bool all_agree_to_stop(bool)                     where several warps run one stream
template <class Unit>
__device__ __forceinline__ void sequence(const Core& core, const Uop* code, uint32_t size,
                                         WarpRegisters& registers, Watch& watch, Unit& unit) {
  // A stream that never waits would not otherwise see the launch end.
  constexpr uint32_t kJumpsBetweenChecks = 1 << 14;
  uint32_t jumps = 0;

  uint32_t step = core.launch.first_step, pc = 0;
  while (step != core.launch.first_step + core.launch.steps) {
    watch.at(step, pc);
    int32_t distance = 1;
    if (pc == size) {
      if (!unit.end_step(step++)) return;
      registers = {};
      distance = -static_cast<int32_t>(size);
    } else if (const Uop uop = code[pc]; uop.kind() != UopKind::kControl) {
      if (!unit.issue(step, pc, uop)) return;
    } else if (uop.opcode == Opcode::kRead) {
      const ControlFields& read = uop.control;
      const int64_t row = int64_t{read.row} + registers.get(read.src);
      if (row < 0 || row >= core.tensors[read.table].layout.rows) return watch.fault(Obstacle::kBadAddress);
      registers.set(read.dst, core.table_row(read.table, step, static_cast<uint32_t>(row))[read.col]);
    } else {
      distance = run_control(uop.opcode, uop.control, registers);
    }
    pc += distance;
    if (distance <= 0 && ++jumps % kJumpsBetweenChecks == 0 &&
        unit.all_agree_to_stop(watch.interrupted(size == 0 ? Obstacle::kNothing : Obstacle::kLoop))) {
      return;
    }
  }
}

}  // namespace headrace::gpu
