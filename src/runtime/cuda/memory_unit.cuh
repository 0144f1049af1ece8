// What load and store units share. Each is one warp that runs its requests in order.
#pragma once

#include <cstdint>

#include "runtime/cuda/tracer.cuh"
#include "runtime/cuda/watch.cuh"

namespace headrace::gpu {

template <uint32_t kStreams, bool kTraced>
class MemoryUnit {
 protected:
  /// `number` counts the load units and then the store units.
  __device__ MemoryUnit(const Core& core, uint32_t number)
      : core_(core),
        watch_(core.launch, kFirstLoadUnit + number),
        tracer_(core.launch, kFirstLoadUnit + number, lane_id() == 0),
        queue_(local_memory().queues.units[number]),
        open_step_(core.launch.first_step) {}

  /// False when there are no more.
  __device__ __forceinline__ bool take(Request& request) {
    if (watch_.stopped() || !watch_.until(Obstacle::kNothing, queue_.sent, taken_)) return false;
    request = queue_.requests[taken_ % kUnitDepth];
    __syncwarp();
    if (lane_id() == 0) queue_.taken[taken_].arrive();
    taken_ += 1;
    watch_.at(request.step, request.pc);
    return request.pc != Request::kEndOfLaunch;
  }

  __device__ static uint32_t closings_before(uint32_t step) { return step * gridDim.x * kStreams; }

  /// Acquires from the release in StoreUnit::close_step.
  __device__ __forceinline__ bool await_previous_step(uint32_t step) {
    if (open_step_ == step) return true;
    open_step_ = step;
    return watch_.until(Obstacle::kPreviousStep, [&] {
      return reached(DeviceWord(core_.launch.status->closings).load(cuda::memory_order_acquire),
                     closings_before(step));
    });
  }

  /// Checks the index of every lane that has one.
  __device__ __forceinline__ bool all_below(bool has_index, uint32_t index, uint32_t limit) {
    const uint32_t bad = __ballot_sync(kAllLanes, has_index && index >= limit);
    if (bad == 0) return true;
    const uint32_t first_bad = __shfl_sync(kAllLanes, index, __ffs(static_cast<int>(bad)) - 1);
    watch_.fault(Obstacle::kBadIndex, static_cast<int32_t>(first_bad), static_cast<int32_t>(limit));
    return false;
  }

  /// Where a row of a region starts in a step's copy, following its index if it has one. A lane may ask
  /// for a row past the last, and must not use the answer. After a bad index, the watch has stopped.
  __device__ __forceinline__ std::byte* row_start(const MemoryFields& fields, const Request& request,
                                                  uint32_t row, uint32_t copy_step) {
    const LinkedTensor& tensor = core_.tensors[fields.tensor];
    uint32_t in_plane = request.row + row;
    if (fields.index != kNone) {
      if (row < fields.rows) in_plane = *core_.table_row(fields.index, request.step, fields.index_row + row);
      all_below(row < fields.rows, in_plane, tensor.layout.rows);
    }
    return tensor.data + (tensor.layout.first_row(copy_step, request.plane) + in_plane) * tensor.pitch +
           request.col * bytes_of(tensor.layout.dtype);
  }

  __device__ uint32_t row_granules(const MemoryFields& fields) const {
    return ceil_div(fields.cols * bytes_of(core_.tensors[fields.tensor].layout.dtype), kGranuleBytes);
  }

  const Core& core_;
  Watch watch_;
  Tracer<kTraced> tracer_;

 private:
  UnitQueue& queue_;
  uint32_t taken_ = 0;
  uint32_t open_step_;  // all steps before this one are known to have closed
};

}  // namespace headrace::gpu
