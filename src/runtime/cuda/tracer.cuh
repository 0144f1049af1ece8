#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "runtime/cuda/core.cuh"

namespace headrace::gpu {

/// Records a unit's events, in registers until each is finished. All lanes of a warp call its methods.
/// A kernel without kTraced has none of this code.
template <bool kTraced>
class Tracer {
 public:
  __device__ Tracer(const Launch& launch, uint32_t unit)
      : launch_(launch), unit_(unit), step_(launch.first_step - 1) {}

  __device__ __forceinline__ void issue() {
    issue_ = now();
    stalled_ = 0;
  }

  __device__ __forceinline__ void ready() { ready_ = now(); }

  /// Calls `wait`, and counts its time as a stall.
  template <class Wait>
  __device__ __forceinline__ void stall(Wait wait) {
    stalled_ -= now();
    wait();
    stalled_ += now();
  }

  /// One lane of one of the unit's warps is the `writer`. A compute µop has a request with no region.
  __device__ __forceinline__ void finish(const Request& request, bool writer = lane_id() == 0) {
    if constexpr (kTraced) {
      const uint32_t finish = now();
      write(request, writer, 0, issue_, finish);
      count_ += 1;
    }
  }

  /// For the requests of lanes [first, end), which became ready together. The first gets the time before
  /// that, and the last the time after it.
  __device__ __forceinline__ void finish_together(const Request& request, uint32_t first, uint32_t end) {
    if constexpr (kTraced) {
      const uint32_t finish = now(), lane = lane_id();
      write(request, lane >= first && lane < end, lane - first, lane == first ? issue_ : ready_,
            lane == end - 1 ? finish : ready_);
      count_ += end - first;
      issue_ = finish;
    }
  }

 private:
  __device__ static uint32_t now() { return kTraced ? cuda::ptx::get_sreg_globaltimer_lo() : 0; }

  __device__ __forceinline__ void write(const Request& request, bool writer, uint32_t rank, uint32_t issue,
                                        uint32_t finish) {
    if (request.step != step_) count_ = 0;
    step_ = request.step;
    const uint32_t list = (step_ % kTracedSteps * gridDim.x + blockIdx.x) * kUnitsPerCore + unit_;
    const uint64_t at =
        uint64_t{list} * (launch_.trace_events + 1) + min(count_ + rank, launch_.trace_events);
    if (writer) {
      launch_.trace[at] = {.step = step_,
                           .pc = request.pc,
                           .plane = request.plane,
                           .row = request.row,
                           .col = request.col,
                           .entries = request.entries,
                           .issue = issue,
                           .ready = ready_,
                           .finish = finish,
                           .stalled = stalled_};
    }
    __syncwarp();
  }

  const Launch& launch_;
  uint32_t unit_;
  uint32_t step_, count_ = 0;  // of its events so far
  uint32_t issue_ = 0, ready_ = 0, stalled_ = 0;
};

}  // namespace headrace::gpu
