// What load and store units share. Each is one warp that runs its requests in order.
#pragma once

#include <cstdint>

#include "isa/address.h"
#include "runtime/cuda/build.cuh"
#include "runtime/cuda/tracer.cuh"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

template <class Build, class ExitHook>
class MemoryUnit {
 protected:
  /// `number` counts the load units and then the store units.
  __device__ MemoryUnit(const Core& core, uint32_t number)
      : core_(core),
        watch_(core.launch, kFirstLoadUnit + number),
        tracer_(core.launch, kFirstLoadUnit + number),
        queue_(local_memory().queues.units[number]),
        open_step_(core.first_step) {}

  /// The next request from the control unit, if there is one.
  __device__ __forceinline__ bool take(Request& request) {
    watch_.until(WaitReason::kNothing, queue_.sent, taken_);
    request = queue_.requests[taken_ % kUnitDepth];
    ptx::as_one([&] { queue_.taken[taken_].arrive(); });
    taken_ += 1;
    return request.pc != Request::kEndOfLaunch;
  }

  __device__ __forceinline__ void begin(const Request& request) {
    request_ = request;
    watch_.at(request.step, request.pc);
  }

  /// Sets uop_ and tensor_.
  __device__ __forceinline__ void fetch() {
    tracer_.issue();
    uop_ = core_.template uop_at<Build::kWide>(core_.memory, 0, request_.pc);
    tensor_ = core_.tensors[fields().tensor];
  }

  __device__ const MemoryFields& fields() const { return uop_.memory; }

  /// As far as the unit knows.
  __device__ bool has_previous_step_closed() const { return open_step_ == request_.step; }

  __device__ __forceinline__ void await_previous_step() {
    if (has_previous_step_closed()) return;
    open_step_ = request_.step;
    await_closing<Build>(core_.launch, open_step_, watch_);
  }

  __device__ DeviceWord counter_of(const LinkedDependency& dependency) const {
    return DeviceWord(dependency.counters[request_.plane * kCounterStride]);
  }

  /// Checks the index of every lane.
  __device__ __forceinline__ void require_below(uint32_t index, uint32_t limit) {
    const uint32_t lane = ptx::lanes_before_first(index >= limit);
    if (lane == kWarpSize) return;
    watch_.fault(WaitReason::kBadIndex, static_cast<int32_t>(ptx::from_lane(lane, index)),
                 static_cast<int32_t>(limit));
  }

  /// A µop checks its whole index before it starts, so that it never stops half way.
  __device__ __forceinline__ void check_index() {
    if (fields().index == kNone) return;
#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += kWarpSize)
      require_below(index_of(done + lane_id()), tensor_.layout.rows);
  }

  /// The number in its plane of a row of the region. A lane may ask for a row past the last, and must not use
  /// the answer.
  __device__ __forceinline__ uint32_t row_number(uint32_t row) const {
    // A program with a race could change an index after its check.
    return fields().index == kNone ? request_.row + row : min(index_of(row), tensor_.layout.rows - 1);
  }

  /// Where that row starts in a step's copy.
  __device__ __forceinline__ std::byte* row_start(uint32_t row, uint32_t step) const {
    return row_of(tensor_, step, request_.plane, row_number(row)) + request_.col * element_bytes();
  }

  __device__ std::byte* place_row(uint32_t row) const {
    return arena_at(fields().place.offset() + row * fields().place.pitch());
  }

  __device__ uint32_t element_bytes() const { return bytes_of(tensor_.layout.dtype); }
  __device__ uint32_t row_granules() const {
    return ceil_div(fields().cols * element_bytes(), kGranuleBytes);
  }

  const Core& core_;
  Watch<ExitHook> watch_;
  Tracer<Build::kTraced> tracer_;
  Request request_{};
  Uop uop_;
  LinkedTensor tensor_{};

 private:
  __device__ __forceinline__ uint32_t index_of(uint32_t row) const {
    const LinkedTensor table = core_.tensors[fields().index];
    return element_of(table, request_.step, fields().index_row + min(row, fields().rows - 1), 0,
                      Build::kManyRows ? index_plane(table.layout, request_.plane) : 0);
  }

  UnitQueue& queue_;
  uint32_t taken_ = 0;
  uint32_t open_step_;  // all steps before this one are known to have closed
};

}  // namespace headrace::gpu
