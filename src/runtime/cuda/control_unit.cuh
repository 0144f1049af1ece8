// The memory core's control unit: one warp that forms addresses, dispatches µops to the load and store
// units, and allocates queue entries and slots in program order. It waits for data only at a weave that
// `skips`, whose length that decides.
#pragma once

#include <cstdint>

#include "runtime/cuda/allocator.cuh"
#include "runtime/cuda/claim.cuh"
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/tracer.cuh"

namespace headrace::gpu {

template <class Build>
class ControlUnit {
  using ExitHook = cuda::std::conditional_t<Build::kWide, AwaitCluster, NoExitHook>;

 public:
  __device__ ControlUnit(const Core& core, uint32_t size)
      : core_(core),
        size_(size),
        watch_(core.launch, kControlUnit),
        tracer_(core.launch, kControlUnit),
        allocator_(core.launch) {}

  __device__ __forceinline__ void run() {
    sequence(core_, core_.memory, 0, size_, registers_, watch_, *this);
    broadcast(0, {.pc = Request::kEndOfLaunch});
    ExitHook()();
  }

  __device__ __forceinline__ uint32_t issue(uint32_t step, uint32_t pc, const Uop& first) {
    tracer_.issue();
    // A task needs no bound: it ends with a control µop, and the last task is followed by a warp of padding.
    const uint32_t size = Build::kWide && pc >= kFirstTaskPc ? UINT32_MAX : size_;
    const Uop uop = core_.uop_at<Build::kWide>(core_.memory, 0, min(pc + lane_id(), size - 1));
    const uint32_t stream = Build::kStreams == 1 ? 0 : uop.stream;
    Decoded own{.request = {.pc = pc + lane_id(), .step = step},
                .stream = stream,
                .unit = uop.kind() == UopKind::kStore ? kLoadUnits + stream : uop.memory.flow % kLoadUnits,
                .tiled = takes_slots(uop.opcode)};
    const bool is_decoded = decode<Build::kWide>(core_, size, uop, registers_, own.request, own.room);
    const uint32_t count =
        ptx::lanes_before_first(!is_decoded || (Build::kManyRows && lane_id() != 0 && may_skip(uop)));
    if (count == 0) watch_.fault(WaitReason::kBadAddress);
    if (Build::kManyRows && may_skip(first)) look_up(uop.memory, first.memory.weave, count, own.request);
    own.entries = Build::kManyRows ? entries_at(uop.memory, own.request.entries) : own.request.entries;
    number_in_order(uop, lane_id() < count, own);

    // Requests are sent before their entries are allocated, so that a unit is ready when its load can start.
#pragma unroll 1
    for (uint32_t done = 0; done < count;) {
      watch_.at(step, pc + done);
      const uint32_t end = dispatch(own, done, count);
      tracer_.ready();
      if constexpr (!Build::kWide) allocate(uop.memory, own, step, pc, done, end);
      tracer_.finish_together(own.request, done, end);
      done = end;
    }
    return count;
  }

  __device__ __forceinline__ void end_step(uint32_t step) {
    broadcast(kLoadUnits, {.pc = Request::kEndOfStep, .step = step});
  }

  __device__ __forceinline__ uint32_t claim(uint32_t step, uint32_t pool, bool is_first)
    requires Build::kWide
  {
    Claims<Build::kStreams> claims(core_.launch.pools, registers_, step, pool);
    if (is_first) {
      await_closing<Build>(core_.launch, step, watch_);
      await_stores();
      claims.open();
    }
    const uint32_t pc = claims.next(watch_);
    if (pc == kNoTask) await_stores();
    return pc;
  }

 private:
  static constexpr uint32_t kUnits = kLoadUnits + Build::kStreams;

  /// A lane's µop.
  struct Decoded {
    Request request;
    uint32_t stream = 0, unit = 0;
    uint32_t number = 0;   // in its unit's queue
    uint32_t entries = 0;  // how far it advances the stream's queue
    bool tiled = false;
    TileRoom room;
  };

  /// Looks up the slab of a weave that `skips`, once its second load's wait is over. That also saves the load
  /// units their own trip to the index, during which their tiles in flight would drain.
  __device__ __forceinline__ void look_up(const MemoryFields& fields, uint32_t weave, uint32_t decoded,
                                          Request& request) {
    const uint32_t pc = ptx::from_lane(0, request.pc), wait = ptx::from_lane<uint32_t>(1, fields.wait);
    watch_.at(request.step, pc + min(decoded, weave - 1));
    if (decoded < weave) watch_.fault(WaitReason::kBadAddress);
    watch_.at(request.step, pc + 1);
    if (wait != kNone) {
      await_counter<Build>(core_.dependencies[wait], ptx::from_lane<uint32_t>(1, request.plane), request.step,
                           watch_);
    }
    bool is_absent = false;
    if (lane_id() != 0 && lane_id() < weave) {
      const PickedTile tile(fields);
      const uint32_t slab = slab_of(core_, fields, tile, request.step, request.plane);
      is_absent = !tile.has_slab(slab, core_.tensors[fields.tensor].layout);
      const Corner corner = tile.corner_in(slab);
      if (!Build::kWide)
        request.row = corner.row, request.col = corner.col, request.slab = Request::Slab::kThere;
    }
    __syncwarp();
    if (ptx::ballot(is_absent) != 0 && lane_id() < weave)
      request.entries = 1, request.slab = Request::Slab::kAbsent;
    __syncwarp();
  }

  /// Gives each live lane its entries, its ticket and its place in its unit's queue.
  __device__ __forceinline__ void number_in_order(const Uop& uop, bool live, Decoded& own) {
    const bool is_store = uop.kind() == UopKind::kStore;
#pragma unroll
    for (uint32_t stream = 0; stream < Build::kStreams; ++stream) {
      const bool member = live && own.stream == stream;
      const uint32_t stores = ptx::ballot(member && is_store);
      const uint32_t tokens = ptx::ballot(member && is_store && uop.recv != 0);
      const uint32_t entries = ptx::running_sum(member ? own.entries : 0);
      Counts& counts = counts_[stream];
      if (member) {
        own.request.entry = counts.entries + entries - own.entries;
        own.request.ticket = is_store ? counts.tokens + ptx::rank_in(tokens) + uop.recv
                                      : counts.stores + ptx::rank_in(stores) + 1 - uop.memory.after;
      }
      if (Build::kWide && stream != kVectorStream) {
        own.request.slot = (slot_ + entries - own.entries) % core_.launch.slots;
        slot_ = (slot_ + ptx::from_lane(kWarpSize - 1, entries)) % core_.launch.slots;
      }
      counts.entries += ptx::from_lane(kWarpSize - 1, entries);
      counts.stores += __popc(stores);
      counts.tokens += __popc(tokens);
    }
    own.number = ptx::from_lane(own.unit, sent_);
#pragma unroll
    for (uint32_t unit = 0; unit < kUnits; ++unit) {
      const uint32_t members = ptx::ballot(live && own.unit == unit);
      if (own.unit == unit) own.number += ptx::rank_in(members);
      if (lane_id() == unit) sent_ += __popc(members);
    }
  }

  /// Sends the request of lane `first`, and of as many of the lanes up to `end` as follow it without a wait.
  /// Returns the first lane that is left.
  __device__ __forceinline__ uint32_t dispatch(const Decoded& own, uint32_t first, uint32_t end) {
    UnitQueue& queue = local_memory().queues.units[own.unit];
    const bool pending = lane_id() >= first && lane_id() < end;
    // An mbarrier tells only two phases apart, so at most kUnitDepth lanes may test one queue at once.
    const bool near = ptx::rank_in(__match_any_sync(kAllLanes, pending ? own.unit : kUnits)) < kUnitDepth;
    watch_.until(WaitReason::kRoom, local_memory().queues.units[ptx::from_lane(first, own.unit)].taken,
                 ptx::from_lane(first, own.number) - kUnitDepth);
    const bool has_room = queue.taken.test(own.number - kUnitDepth) && near && pending;
    const uint32_t left = ptx::lanes_before_first(lane_id() >= first && !has_room);
    if (pending && lane_id() < left) {
      queue.requests[own.number % kUnitDepth] = own.request;
      queue.sent[own.number].arrive();
    }
    return left;
  }

  /// With one stream, the entries of loads into the arena go with the next run of tiles.
  __device__ __forceinline__ void allocate(const MemoryFields& fields, const Decoded& own, uint32_t step,
                                           uint32_t pc, uint32_t first, uint32_t end) {
    const bool ends_run = own.tiled || Build::kStreams > 1 || lane_id() == end - 1;
    const uint32_t own_end = own.request.entry + own.entries;
    const auto size = cuda::std::bit_cast<uint32_t>(allocator_.size_of(own.room, fields));
#pragma unroll 1
    for (uint32_t lanes = ptx::ballot(lane_id() >= first && lane_id() < end && ends_run); lanes != 0;
         lanes &= lanes - 1) {
      const uint32_t lane = __ffs(static_cast<int>(lanes)) - 1;
      watch_.at(step, pc + lane);
      allocator_.allocate(Build::kStreams == 1 ? 0 : ptx::from_lane(lane, own.stream),
                          ptx::from_lane(lane, own.tiled ? own.request.entry : own_end),
                          ptx::from_lane(lane, own_end),
                          cuda::std::bit_cast<TileSize>(ptx::from_lane(lane, size)), watch_);
    }
  }

  __device__ __forceinline__ void await_stores() {
#pragma unroll
    for (uint32_t stream = 0; stream < Build::kStreams; ++stream)
      watch_.until(WaitReason::kDrain, local_memory().queues.streams[stream].stores, counts_[stream].stores);
  }

  /// Sends a request to every unit from `first_unit` on.
  __device__ __forceinline__ void broadcast(uint32_t first_unit, const Request& request) {
    const Decoded own{.request = request, .unit = min(lane_id(), kUnits - 1), .number = sent_};
#pragma unroll 1
    for (uint32_t unit = first_unit; unit < kUnits;) unit = dispatch(own, unit, kUnits);
    if (lane_id() >= first_unit) sent_ += 1;
  }

  /// What has been dispatched for a stream.
  struct Counts {
    uint32_t entries = 0, stores = 0, tokens = 0;
  };

  const Core& core_;
  uint32_t size_;
  Watch<ExitHook> watch_;
  Tracer<Build::kTraced> tracer_;
  cuda::std::conditional_t<Build::kStreams == 1, RingAllocator<Build::kManyRows>, SlotAllocator> allocator_;
  WarpRegisters registers_;
  Counts counts_[Build::kStreams];
  uint32_t slot_ = 0;  // of the next entry, in a wide core
  uint32_t sent_ = 0;  // lane u counts the requests for unit u
};

}  // namespace headrace::gpu
