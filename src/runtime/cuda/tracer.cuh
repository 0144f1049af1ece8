#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "runtime/cuda/core.cuh"

namespace headrace::gpu {

/// Records a unit's events. Each field goes straight to global memory, so that it takes no register.
/// Only the unit's one `writer` thread does anything, and a kernel without kTraced has none of this code.
template <bool kTraced>
class Tracer {
 public:
  __device__ Tracer(const Launch& launch, uint32_t unit, bool writer)
      : launch_(launch), unit_(unit), writer_(writer), step_(launch.first_step) {}

  __device__ uint32_t now() const { return on() ? cuda::ptx::get_sreg_globaltimer_lo() : 0; }

  __device__ __forceinline__ void issue(uint32_t step, uint32_t pc) {
    if (!on()) return;
    if (step != step_) count_ = 0;
    step_ = step;
    stalled_ = 0;
    event().issue = now();
    event().step = step;
    event().pc = pc;
  }

  __device__ __forceinline__ void ready() {
    if (on()) event().ready = now();
  }

  /// `since` came from now().
  __device__ __forceinline__ void stalled(uint32_t since) { stalled_ += now() - since; }

  /// A compute µop passes only its entries.
  __device__ __forceinline__ void finish(const Request& request) {
    if (!on()) return;
    TraceEvent& last = event();
    last.finish = now();
    last.stalled = stalled_;
    last.plane = request.plane;
    last.row = request.row;
    last.col = request.col;
    last.entries = request.entries;
    count_ = min(count_ + 1, launch_.trace_events);
  }

 private:
  __device__ bool on() const { return kTraced && writer_; }

  __device__ TraceEvent& event() const {
    const uint32_t list = (step_ % kTracedSteps * gridDim.x + blockIdx.x) * kUnitsPerCore + unit_;
    return launch_.trace[uint64_t{list} * (launch_.trace_events + 1) + count_];
  }

  const Launch& launch_;
  uint32_t unit_;
  bool writer_;
  uint32_t step_, count_ = 0, stalled_ = 0;
};

}  // namespace headrace::gpu
