// The memory core's control unit: one warp that forms addresses, dispatches µops to the load and store
// units, and allocates queue entries and slots in program order. It never waits for data.
#pragma once

#include <cstdint>

#include "isa/address.h"
#include "runtime/cuda/sequencer.cuh"
#include "runtime/cuda/tracer.cuh"

namespace headrace::gpu {

/// Lane s keeps slot s, and a vote finds the first free one. An entry's slot is taken back when there is a
/// need, once the stream's warps have all released it.
template <uint32_t kStreams>
class Allocator {
 public:
  __device__ explicit Allocator(const Launch& launch)
      : slot_bytes_(launch.slot_bytes), is_slot_(lane_id() < launch.slots) {}

  __device__ uint32_t next_entry(uint32_t stream) const { return of(allocated_, stream); }

  __device__ __forceinline__ bool allocate(uint32_t stream, bool with_slot, Watch& watch) {
    const uint32_t entry = next_entry(stream);
    const auto vote = [&] { return __ballot_sync(kAllLanes, is_slot_ && holder_stream_ == kFree); };
    uint32_t free_slots = vote();
    while (entry - of(reclaimed_, stream) == kQueueEntries || (with_slot && free_slots == 0)) {
      if (!reclaim(watch)) return false;
      free_slots = vote();
    }

    StreamQueues& queues = local_memory().queues.streams[stream];
    const uint32_t slot = with_slot ? __ffs(static_cast<int>(free_slots)) - 1 : 0;
    if (with_slot && lane_id() == slot) {
      holder_stream_ = stream;
      holder_entry_ = entry;
    }
    if (lane_id() == 0) {
      queues.slot_offsets[entry % kQueueEntries] = slot * slot_bytes_;
      queues.allocated[entry].arrive();
    }
    count_one(allocated_, stream);
    return true;
  }

 private:
  static constexpr uint32_t kFree = kStreams;

  /// Indexing by a variable would move the array out of registers.
  __device__ static uint32_t of(const uint32_t (&counts)[kStreams], uint32_t stream) {
    return stream == 0 ? counts[0] : counts[kStreams - 1];
  }

  __device__ static BarrierRing<kQueueEntries>& released(uint32_t stream) {
    return local_memory().queues.streams[stream].released;
  }

  /// Waits for the oldest entry of either stream to be released, and takes it back.
  __device__ __forceinline__ bool reclaim(Watch& watch) {
    uint32_t stream = 0;
    if constexpr (kStreams == 1) {
      if (!watch.until(Obstacle::kSlot, released(0), reclaimed_[0])) return false;
    } else {
      // Parking on one stream would leave the other's releases unseen.
      const auto is_released = [&](uint32_t s) {
        return __all_sync(kAllLanes, released(s)[reclaimed_[s]].test(released(s).phase(reclaimed_[s])));
      };
      const auto either = [&] {
        stream = is_released(0) ? 0 : 1;
        return stream == 0 || is_released(1);
      };
      if (!watch.until(Obstacle::kSlot, either)) return false;
    }
    if (holder_stream_ == stream && holder_entry_ == of(reclaimed_, stream)) holder_stream_ = kFree;
    count_one(reclaimed_, stream);
    return true;
  }

  __device__ static void count_one(uint32_t (&counts)[kStreams], uint32_t stream) {
#pragma unroll
    for (uint32_t s = 0; s < kStreams; ++s) counts[s] += s == stream ? 1 : 0;
  }

  uint32_t slot_bytes_;
  uint32_t allocated_[kStreams] = {}, reclaimed_[kStreams] = {};
  bool is_slot_;
  uint32_t holder_stream_ = kFree, holder_entry_ = 0;
};

template <uint32_t kStreams, bool kTraced>
class ControlUnit {
 public:
  __device__ explicit ControlUnit(const Core& core)
      : core_(core),
        watch_(core.launch, kControlUnit),
        tracer_(core.launch, kControlUnit, lane_id() == 0),
        allocator_(core.launch) {}

  __device__ __forceinline__ void run(uint32_t size) {
    sequence(core_, core_.code, size, registers_, watch_, *this);
#pragma unroll 1
    for (uint32_t unit = 0; unit < kLoadUnits + kStreams; ++unit) send(unit, {.pc = Request::kEndOfLaunch});
  }

  __device__ __forceinline__ bool issue(uint32_t step, uint32_t pc, const Uop& uop) {
    tracer_.issue(step, pc);
    const MemoryFields& fields = uop.memory;
    const LinkedTensor& tensor = core_.tensors[fields.tensor];
    const Origin origin = origin_of(uop.opcode, fields, tensor.layout, registers_);
    if (!origin.valid) {
      watch_.fault(Obstacle::kBadAddress);
      return false;
    }
    const uint32_t stream = kStreams == 1 ? 0 : uop.stream;
    Request request{.pc = pc, .step = step, .plane = origin.plane, .row = origin.row, .col = origin.col};

    uint32_t unit = kLoadUnits + stream;
    if (uop.kind() == UopKind::kStore) {
      request.ticket = tokens_.get(stream) + uop.recv;
      tokens_.set(stream, static_cast<int32_t>(request.ticket));
      stores_.set(stream, wrapping_add(stores_.get(stream), 1));
    } else {
      unit = fields.flow % kLoadUnits;
      request.ticket = stores_.get(stream) + 1U - fields.after;
      request.entry = allocator_.next_entry(stream);
      request.entries = uop.send;
      if (uop.opcode == Opcode::kLoadTiles) request.entries = TileWalk(fields, tensor.tile).count();
      if (uop.opcode == Opcode::kLoadPages) {
        const PageRange pages =
            pages_of(registers_.get(fields.first), registers_.get(fields.last), tensor.tile.rows);
        request.row = pages.first;
        request.entries = pages.count;
      }
    }

    // The request goes first: its unit starts on each tile as soon as that has a slot.
    if (!send(unit, request)) return false;
    tracer_.ready();
#pragma unroll 1
    for (uint32_t i = 0; i < request.entries; ++i) {
      if (!allocator_.allocate(stream, takes_slots(uop.opcode), watch_)) return false;
    }
    tracer_.finish(request);
    return true;
  }

  __device__ __forceinline__ bool end_step(uint32_t step) {
#pragma unroll 1
    for (uint32_t stream = 0; stream < kStreams; ++stream)
      send(kLoadUnits + stream, {.pc = Request::kEndOfStep, .step = step});
    return !watch_.stopped();
  }

  __device__ static bool all_agree_to_stop(bool stop) { return stop; }

 private:
  __device__ __forceinline__ bool send(uint32_t unit, const Request& request) {
    UnitQueue& queue = local_memory().queues.units[unit];
    const uint32_t number = sent_.get(unit);
    if (!watch_.until(Obstacle::kRoom, queue.taken, number - kUnitDepth)) return false;
    if (lane_id() == 0) {
      queue.requests[number % kUnitDepth] = request;
      queue.sent[number].arrive();
    }
    sent_.set(unit, static_cast<int32_t>(number + 1));
    return true;
  }

  const Core& core_;
  Watch watch_;
  Tracer<kTraced> tracer_;
  Allocator<kStreams> allocator_;
  WarpRegisters registers_;
  WarpRegisters sent_;             // requests, by unit
  WarpRegisters stores_, tokens_;  // dispatched and claimed, by stream
};

}  // namespace headrace::gpu
