// A store unit writes one stream's results. They are small and others are waiting for them, so it uses
// ordinary stores, which arrive sooner than a bulk copy and its fence.
#pragma once

#include <cstdint>

#include "runtime/cuda/memory_unit.cuh"

namespace headrace::gpu {

template <uint32_t kStreams, bool kTraced>
class StoreUnit : MemoryUnit<kStreams, kTraced, NoFarewell> {
  using Base = MemoryUnit<kStreams, kTraced, NoFarewell>;
  using Base::core_, Base::fields, Base::request_, Base::tracer_, Base::uop_, Base::watch_;

 public:
  __device__ StoreUnit(const Core& core, uint32_t stream)
      : Base(core, kLoadUnits + stream), queues_(local_memory().queues.streams[stream]) {}

  __device__ __forceinline__ void run() {
    for (Request request{}; this->take(request);) serve(request);
  }

  __device__ __forceinline__ void serve(const Request& request) {
    this->begin(request);
    this->await_previous_step();
    if (request_.pc == Request::kEndOfStep) {
      close_step();
    } else {
      this->fetch();
      store(uop_.opcode == Opcode::kStoreHandoff);
      tracer_.finish(request_);
    }
  }

 private:
  __device__ __forceinline__ void store(bool handoff) {
    const Teams teams(kWarpSize, fields().rows);
    const uint32_t granules = this->row_granules(), rank = teams.rank_of(lane_id());
    const uint32_t stand_in = handoff ? kWrittenNan : kUnwritten;
    const auto written = [&](uint32_t word) { return word == kUnwritten ? stand_in : word; };
    this->check_index();

#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += teams.count()) {
      // All that does not need the result is done before the wait for it.
      const uint32_t row = done + teams.team_of(lane_id()), end = row < fields().rows ? granules : 0;
      const auto* from = reinterpret_cast<const uint4*>(this->place_row(row));
      auto* to = reinterpret_cast<uint4*>(this->row_start(row, request_.step + fields().next));
      if (handoff) {
        // The previous step has closed, so nobody reads this copy until this step has too.
        auto* idle = reinterpret_cast<uint4*>(this->row_start(row, request_.step + 1));
#pragma unroll 1
        for (uint32_t i = rank; i < end; i += teams.size())
          ptx::store_relaxed(idle + i, {kUnwritten, kUnwritten, kUnwritten, kUnwritten});
      }
      watch_.until(Obstacle::kResult, queues_.tokens, request_.ticket);
      if (done == 0) tracer_.ready();
#pragma unroll 1
      for (uint32_t i = rank; i < end; i += teams.size()) {
        const uint4 words = from[i];
        ptx::store_relaxed(to + i, {written(words.x), written(words.y), written(words.z), written(words.w)});
      }
    }

    stores_ = stores_.plus(1);
    queues_.stores.publish(stores_);
    if (fields().signal == kNone) return;
    const DeviceWord counter = this->counter_of(core_.dependencies[fields().signal]);
    ptx::as_one([&] { counter.fetch_add(1, cuda::memory_order_release); });
  }

  /// The last unit of all to get here tells the host, and looks whether the host has cancelled.
  __device__ __forceinline__ void close_step() {
    const uint32_t next_step = request_.step + 1;
    bool last = false;
    ptx::as_one([&] {
      const uint32_t before =
          DeviceWord(core_.launch.status->closings).fetch_add(1, cuda::memory_order_acq_rel);
      last = before + 1 == this->closings_before(next_step);
      if (last) HostWord(core_.launch.host->closed_steps).store(next_step, cuda::memory_order_release);
    });
    if (!ptx::all(!last)) watch_.check(Obstacle::kNothing, true);
  }

  StreamQueues& queues_;
  Tally stores_;
};

}  // namespace headrace::gpu
