// A store unit writes one stream's results. They are small and others are waiting for them, so it uses
// ordinary stores, which arrive sooner than a bulk copy and its fence.
#pragma once

#include <cstdint>

#include "runtime/cuda/memory_unit.cuh"

namespace headrace::gpu {

template <uint32_t kStreams, bool kTraced>
class StoreUnit : MemoryUnit<kStreams, kTraced> {
 public:
  __device__ StoreUnit(const Core& core, uint32_t stream)
      : MemoryUnit<kStreams, kTraced>(core, kLoadUnits + stream),
        queues_(local_memory().queues.streams[stream]) {}

  __device__ __forceinline__ void run() {
    Request request;
    while (this->take(request) && this->await_previous_step(request.step)) {
      if (request.pc == Request::kEndOfStep) {
        close_step(request.step);
      } else {
        tracer_.issue(request.step, request.pc);
        const Uop uop = core_.code[request.pc];
        store(uop.memory, request, uop.opcode == Opcode::kStoreHandoff);
        tracer_.finish(request);
      }
    }
  }

 private:
  using MemoryUnit<kStreams, kTraced>::core_;
  using MemoryUnit<kStreams, kTraced>::watch_;
  using MemoryUnit<kStreams, kTraced>::tracer_;

  __device__ static uint32_t written(uint32_t word) { return word == kUnwritten ? kWrittenNan : word; }

  __device__ __forceinline__ void store(const MemoryFields& fields, const Request& request, bool handoff) {
    const Teams teams(kWarpSize, fields.rows);
    const uint32_t granules = this->row_granules(fields), rank = teams.rank_of(lane_id());

    for (uint32_t done = 0; done < fields.rows; done += teams.count()) {
      // All that does not need the result is done before the wait for it.
      const uint32_t row = done + teams.team_of(lane_id()), end = row < fields.rows ? granules : 0;
      const auto* from =
          reinterpret_cast<const uint4*>(core_.arena(fields.place) + row * fields.place.pitch());
      auto* to = reinterpret_cast<uint4*>(this->row_start(fields, request, row, request.step + fields.next));
      if (watch_.stopped()) return;
      if (handoff) {
        // The previous step has closed, so nobody reads this copy until this step has too.
        auto* idle = reinterpret_cast<uint4*>(this->row_start(fields, request, row, request.step + 1));
#pragma unroll 1
        for (uint32_t i = rank; i < end; i += teams.size()) {
          ptx::store_relaxed(idle + i, {kUnwritten, kUnwritten, kUnwritten, kUnwritten});
        }
      }
      if (!watch_.until(Obstacle::kResult, queues_.tokens, request.ticket)) return;
      if (done == 0) tracer_.ready();
#pragma unroll 1
      for (uint32_t i = rank; i < end; i += teams.size()) {
        const uint4 w = from[i];
        ptx::store_relaxed(to + i,
                           handoff ? uint4{written(w.x), written(w.y), written(w.z), written(w.w)} : w);
      }
    }

    stores_ += 1;
    __syncwarp();  // so that lane 0 releases the other lanes' accesses too
    if (lane_id() != 0) return;
    queues_.stores.raise_to(stores_);
    if (fields.signal != kNone)
      DeviceWord(core_.counter(fields.signal, request.plane)).fetch_add(1, cuda::memory_order_release);
  }

  /// The last unit of all to get here tells the host, and looks whether the host has cancelled.
  __device__ __forceinline__ void close_step(uint32_t step) {
    bool last = false;
    if (lane_id() == 0) {
      const uint32_t before =
          DeviceWord(core_.launch.status->closings).fetch_add(1, cuda::memory_order_acq_rel);
      last = before + 1 == this->closings_before(step + 1);
      if (last) HostWord(core_.launch.host->closed_steps).store(step + 1, cuda::memory_order_release);
    }
    if (__any_sync(kAllLanes, last)) watch_.interrupted(Obstacle::kNothing);
  }

  StreamQueues& queues_;
  uint32_t stores_ = 0;
};

}  // namespace headrace::gpu
