// A load unit waits for each µop's dependencies and starts its copies. It waits for a copy to land only
// to keep the cap on bytes in flight.
#pragma once

#include <cstdint>

#include "formats/unpack.h"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/in_flight.cuh"
#include "runtime/cuda/memory_unit.cuh"
#include "runtime/cuda/ring.cuh"

namespace headrace::gpu {

template <class Build>
class LoadUnit : MemoryUnit<Build, AwaitCopies<Build::kWide>> {
  using Base = MemoryUnit<Build, AwaitCopies<Build::kWide>>;
  using Base::core_, Base::fields, Base::request_, Base::tensor_, Base::tracer_, Base::uop_, Base::watch_;

 public:
  __device__ LoadUnit(const Core& core, uint32_t number) : Base(core, number) {}

  __device__ __forceinline__ void run() {
    for (Request request{}; this->take(request);) serve(request);
    AwaitCopies<Build::kWide>()();
  }

  __device__ __forceinline__ void serve(const Request& request) {
    this->begin(request);
    this->fetch();
    if (uop_.opcode == Opcode::kLoadHandoff) {
      poll_handoff();
    } else if (takes_slots(uop_.opcode)) {
      copy_tiles();
    } else if (uop_.opcode == Opcode::kLoad) {
      Build::kStreams == 1 && is_packed(tensor_.layout.encoding) ? widen_rows() : copy_rows();
    } else {
      prefetch_rows();
    }
    tracer_.finish(request_);
  }

 private:
  /// The granules that a lane has in flight while it polls. A short round sees the data sooner, and the
  /// memory units of a larger kernel have fewer registers.
  static constexpr uint32_t kShortPoll = Build::kWide ? 2 : 4, kMediumPoll = 8;
  static constexpr uint32_t kLongestPoll = Build::kManyRows ? kMediumPoll : 16;
  static constexpr uint32_t kLongPoll = Build::kWide ? kShortPoll : kLongestPoll;

  __device__ uint32_t stream() const { return Build::kStreams == 1 ? 0 : uop_.stream; }
  __device__ StreamQueues& queues() const { return local_memory().queues.streams[stream()]; }

  /// The local wait comes first, so that no core polls global memory before its own part is done.
  __device__ __forceinline__ void await_dependencies() {
    const bool changes = tensor_.stored || (fields().index != kNone && core_.tensors[fields().index].stored);
    if (fields().after != 0) watch_.until(WaitReason::kStore, queues().stores, request_.ticket);
    if (changes) this->await_previous_step();
    if (fields().wait != kNone)
      await_counter<Build>(core_.dependencies[fields().wait], request_.plane, request_.step, watch_);
    tracer_.ready();
  }

  __device__ __forceinline__ void await_place() {
    if constexpr (Build::kWide) {
      await_far_slot(core_.launch, request_.entry, watch_, stream());
    } else {
      watch_.until(WaitReason::kSlot, queues().allocated, request_.entry + 1);
    }
  }

  /// Calls `act(row, start)` for each row, in one lane. The copy engine takes one row at a time, so the lanes
  /// share the rows only where there are many addresses to form, and entries of an index to read.
  template <class Act>
  __device__ __forceinline__ void for_each_row(Act act) {
#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += Build::kManyRows ? kWarpSize : 1) {
      const uint32_t row = done + (Build::kManyRows ? lane_id() : 0);
      const std::byte* const start = this->row_start(row, request_.step);
      if constexpr (Build::kManyRows) {
        if (row < fields().rows) act(row, start);
        __syncwarp();
      } else {
        ptx::as_one([&] { act(row, start); });
      }
    }
  }

  __device__ __forceinline__ void prefetch_rows() {
    tracer_.ready();
    for_each_row([&](uint32_t /*row*/, const std::byte* start) {
      ptx::prefetch_bytes(start, this->row_granules() * kGranuleBytes);
    });
  }

  __device__ __forceinline__ void copy_rows() {
    const uint32_t row_bytes = this->row_granules() * kGranuleBytes;
    await_place();
    await_dependencies();
    this->check_index();
    if (tensor_.stored) ptx::fence_global_for_copies();
    ptx::fence_shared_for_copies();

    // A core's arena is smaller than the most bytes that a barrier can expect.
    ptx::Mbarrier& landed = queues().landed[request_.entry];
    ptx::as_one([&] { start_entry(queues(), request_.entry).arrive_and_expect(fields().rows * row_bytes); });
    const ptx::CachePolicy policy =
        ptx::cache_policy(Build::kManyRows && tensor_.read_once && fields().rows > 1);
    for_each_row([&](uint32_t row, const std::byte* start) {
      ptx::copy_bytes(this->place_row(row), start, row_bytes, landed, policy);
    });
  }

  /// Four lanes take each atom of a row. A tied embedding is loaded so, once a step.
  __device__ __forceinline__ void widen_rows() {
    await_place();
    await_dependencies();
    this->check_index();
    formats::AllAtoms::visit(tensor_.layout.encoding, [&]<class Atom>(formats::Tag<Atom> /*tag*/) {
      const uint32_t atoms = fields().cols / kAtomCols;
#pragma unroll 1
      for (uint32_t done = 0; done < fields().rows * atoms; done += kWarpSize / 4) {
        const uint32_t own = min(done + lane_id() / 4, fields().rows * atoms - 1);
        const uint32_t row = own / atoms, atom = own % atoms, number = this->row_number(row);
        const auto* const band =
            reinterpret_cast<const Atom*>(row_of(tensor_, 0, request_.plane, number / kAtomRows * kAtomRows));
        const formats::LanePairs pairs = formats::rounded_pairs(band[request_.col / kAtomCols + atom],
                                                                number % kAtomRows * 4 + lane_id() % 4);
        uint32_t* const to =
            reinterpret_cast<uint32_t*>(this->place_row(row)) + atom * kAtomCols / 2 + lane_id() % 4;
#pragma unroll
        for (uint32_t i = 0; i < formats::kLanePairs; ++i) to[4 * i] = pairs.at[i];
      }
    });
    ptx::as_one([&] { start_entry(queues(), request_.entry).arrive(); });
  }

  /// What the copies of a run of tiles have in common.
  struct Source {
    const TensorMap* map;
    ptx::CachePolicy policy;
    uint32_t tile_bytes;
  };

  __device__ __forceinline__ void copy_tiles() {
    const Source source{&core_.launch.maps[fields().tensor], ptx::cache_policy(tensor_.read_once),
                        tensor_.tile_bytes};
    await_dependencies();
    if constexpr (Build::kTier == Tier::kBatch) {
      if (ptx::all(request_.slab == Request::Slab::kAbsent)) return skip_tile();
      if (ptx::all(request_.slab == Request::Slab::kThere)) uop_.opcode = Opcode::kLoadTiles;
    }
    if (tensor_.stored) ptx::fence_global_for_copies();
    if constexpr (Build::kWide) {
      copy_to_ring(source);
    } else {
      copy_to_allocated(source);
    }
  }

  /// No handler reads the one round of a weave that is cut short.
  __device__ __forceinline__ void skip_tile() {
    await_place();
    ptx::as_one([&] {
      local_memory().queues.cut_short[request_.entry % kQueueEntries] = request_.entry;
      start_entry(queues(), request_.entry).arrive();
    });
  }

  /// Calls `act(number, box)` for each tile of the run.
  template <class Act>
  __device__ __forceinline__ void for_each_tile(Act act) {
#pragma unroll 1
    for (uint32_t first = 0; first < request_.entries; first += kWarpSize) {
      const Box own = find_tiles(core_, uop_, tensor_, request_, first,
                                 [&](uint32_t index, uint32_t limit) { this->require_below(index, limit); });
      const uint32_t count = min(request_.entries - first, kWarpSize);
#pragma unroll 1
      for (uint32_t lane = 0; lane < count; ++lane)
        act(first + lane, Box{ptx::from_lane(lane, own.row), ptx::from_lane(lane, own.line)});
    }
  }

  /// Called by one lane: arms the entry's barrier for the tile's bytes.
  __device__ __forceinline__ ptx::Mbarrier& expect_tile(const Source& source, uint32_t entry) {
    ptx::Mbarrier& landed = start_entry(queues(), entry);
    landed.arrive_and_expect(source.tile_bytes);
    return landed;
  }

  /// The copy engine would take several times as long over an absent tile's zeros as over a real tile.
  __device__ __forceinline__ void clear_tile(const Source& source, uint32_t entry, std::byte* slot) {
    const auto left = static_cast<int32_t>(source.tile_bytes / kGranuleBytes - lane_id());
#pragma unroll
    for (int32_t i = 0; i < static_cast<int32_t>(kTileBytes / kGranuleBytes); i += kWarpSize) {
      if (i < left) reinterpret_cast<uint4*>(slot)[lane_id() + i] = {};
    }
    __syncwarp();
    if constexpr (Build::kWide) ptx::fence_shared_for_copies();  // only a matmul reads it in the async proxy
    ptx::as_one([&] {
      if (request_.entries == 1) local_memory().queues.cut_short[entry % kQueueEntries] = entry;
      start_entry(queues(), entry).arrive();
    });
  }

  __device__ __forceinline__ void copy_tile(const Source& source, Box box, uint32_t entry, std::byte* slot) {
    if (Build::kManyRows && box.line == kPastEveryRow) return clear_tile(source, entry, slot);
    ptx::as_one([&] {
      ptx::copy_box(slot, source.map, box.row, box.line, expect_tile(source, entry), source.policy);
    });
  }

  /// Waits until the older tiles that start before `byte` of the ring have been released. Returns how far it
  /// is then known to be free. Each lane looks at one of the entries before `entry`.
  __device__ __forceinline__ uint32_t await_ring(uint32_t entry, uint32_t byte) {
    const uint32_t earlier = entry - 1 - lane_id();
    const uint32_t start = queues().ring_start(earlier), next_start = queues().ring_start(earlier + 1);
    // A tile that is written back may be released after younger ones.
    const uint32_t held = kWarpSize - __clz(static_cast<int>(ptx::ballot(!queues().released.test(earlier))));
    const uint32_t clear = ptx::lanes_before_first(!reached(start, byte));
    if (clear < held)
      watch_.until(WaitReason::kSlot, queues().released, entry - 1 - min(max(lane_id(), clear), held - 1));
    return ptx::from_lane(min(clear, held), next_start);
  }

  /// A lone warp takes some 30 cycles for each shuffle, read of shared memory and branch, and a packed tile
  /// is due every 500. So the reads overlap, and one branch serves a tile that has nothing to wait for.
  __device__ __forceinline__ void copy_to_allocated(const Source& source) {
    const uint32_t stride = Build::kManyRows ? entry_stride(fields()) : 1;
    const uint32_t slack = core_.launch.ring_bytes - source.tile_bytes;
    uint32_t allocated = request_.entry, freed = 0;
    for_each_tile([&](uint32_t number, Box box) {
      const uint32_t entry = request_.entry + number * stride;
      const bool is_allocated = reached(allocated, entry + 1);
      const auto oldest = in_flight_.oldest(tensor_.tiles_in_flight);
      uint32_t offset = ptx::load_relaxed_shared(queues().slot_offsets[entry % kQueueEntries]);
      uint32_t overlapped = queues().ring_start(entry) - slack;
      const bool is_free = is_allocated & reached(freed, overlapped), has_room = oldest.has_landed();
      if (Build::kStreams != 1 || !ptx::all(has_room & is_free)) {
        if (Build::kStreams != 1 || !ptx::all(is_free)) {
          if (!ptx::all(is_allocated)) {
            tracer_.stall(
                [&] { allocated = watch_.until(WaitReason::kSlot, queues().allocated, entry + 1); });
            offset = queues().slot_offsets[entry % kQueueEntries];
            overlapped = queues().ring_start(entry) - slack;
          }
          if (Build::kStreams == 1) tracer_.stall([&] { freed = await_ring(entry, overlapped); });
          ptx::fence_shared_for_copies();  // after the reads of those slots' last tiles
        }
        // The cap comes last, so that a copy follows closely on the one that made room for it.
        const bool is_absent = Build::kManyRows && box.line == kPastEveryRow;
        if (Build::kStreams != 1 || !ptx::all(has_room || is_absent)) oldest.await(watch_);
      }
      copy_tile(source, box, entry, arena_at(offset));
      in_flight_.add(stream(), entry);
    });
  }

  /// The tensor cores need every slot of the ring in flight, so the cap on bytes in flight does not apply.
  __device__ __forceinline__ void copy_to_ring(const Source& source) {
    if (request_.entries == 0) return;
    const Launch& launch = core_.launch;
    const uint32_t stride = entry_stride(fields());
    // Only the tensor cores read woven tiles, so a slot whose previous tile was woven needs no proxy fence.
    const uint32_t fenced = fields().weave == 0 ? UINT32_MAX : launch.slots;
    const bool multicasts = uop_.opcode == Opcode::kLoadMulticast;
    const bool sends = request_.entry % kMaxCluster == ptx::cluster_rank();
    RingCursor slot(launch, request_.slot);
    tracer_.stall([&] { await_far_slot(launch, request_.entry, watch_); });
    for_each_tile([&](uint32_t number, Box box) {
      const uint32_t entry = request_.entry + number * stride;
      tracer_.stall([&] { await_slot(launch, entry, watch_); });
      if (number * stride < fenced) ptx::fence_shared_for_copies();
      if (!multicasts) {
        copy_tile(source, box, entry, slot.data());
      } else if (sends) {
        multicast_tile(source, box, entry, slot.data());
      } else {
        grant_tile(source, entry);
      }
      slot.advance(stride);
    });
  }

  /// One core of the cluster sends each run. It sends a tile once the other core has granted a slot for it.
  __device__ __forceinline__ void multicast_tile(const Source& source, Box box, uint32_t entry,
                                                 std::byte* slot) {
    const uint32_t& granted = wide_queues().granted[entry % kQueueEntries];
    tracer_.stall([&] {
      watch_.until(WaitReason::kPeer, [&] { return ptx::load_from_cluster(granted) == entry + 1; });
    });
    ptx::as_one([&] {
      ptx::multicast_box(slot, source.map, box.row, box.line, expect_tile(source, entry), source.policy);
    });
  }

  /// A grant publishes no data, and the slot's last readers have finished, so it needs no cluster-wide fence.
  __device__ __forceinline__ void grant_tile(const Source& source, uint32_t entry) {
    ptx::as_one([&] {
      ptx::store_to_block(ptx::cluster_rank() ^ 1, wide_queues().granted[entry % kQueueEntries], entry + 1);
      expect_tile(source, entry);
    });
  }

  /// A team of lanes takes each row, so that all rows are in flight together.
  __device__ __forceinline__ void poll_handoff() {
    const Teams teams(kWarpSize, fields().rows);
    const uint32_t granules = this->row_granules(), rank = teams.rank_of(lane_id());
    await_place();
    tracer_.ready();
    if (!this->has_previous_step_closed()) await_dependencies();

#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += teams.count()) {
      const uint32_t row = done + teams.team_of(lane_id());
      const auto* from = reinterpret_cast<const uint4*>(this->row_start(row, request_.step));
      auto* to = reinterpret_cast<uint4*>(this->place_row(row));
#pragma unroll 1
      for (uint32_t start = 0; start < granules; start += kLongPoll * teams.size()) {
        const uint32_t first = start + rank;
        const uint32_t count =
            row < fields().rows && first < granules ? teams.team_of(granules - 1 - first) + 1 : 0;
        if (Build::kWide || granules <= kShortPoll * teams.size()) {
          poll_granules<kShortPoll>(from + first, to + first, teams.size(), count);
        } else if (granules <= kMediumPoll * teams.size()) {
          poll_granules<kMediumPoll>(from + first, to + first, teams.size(), count);
        } else {
          poll_granules<kLongPoll>(from + first, to + first, teams.size(), count);
        }
      }
    }
    ptx::as_one([&] { start_entry(queues(), request_.entry).arrive(); });
  }

  /// Copies `count` granules, `stride` apart, rereading each until all its words are written. While nothing
  /// at all has come, a long round is cut to one granule a lane, so as not to take bandwidth from the
  /// writers.
  template <uint32_t kMost>
  __device__ __forceinline__ void poll_granules(const uint4* from, uint4* to, uint32_t stride,
                                                uint32_t count) {
    const uint32_t all = (1U << min(count, kMost)) - 1;
    uint32_t missing = all, asked = all;
    // The wait for the place is in the same loop, so that the first round follows it closely.
    WaitReason reason = fields().after != 0 ? WaitReason::kStore : WaitReason::kHandoff;
    watch_.until(reason, [&] {
      if (ptx::all(reason == WaitReason::kStore)) {
        if (!ptx::all(reached(queues().stores.poll(request_.ticket), request_.ticket))) return false;
        reason = WaitReason::kHandoff;
        tracer_.ready();
      }
      const uint4* const start = ptx::opaque(from);
      uint4 words[kMost];
#pragma unroll
      for (uint32_t i = 0; i < kMost; ++i) {
        words[i] = (asked >> i & 1) != 0 ? ptx::load_relaxed<Build::kHasRanks>(start + i * stride)
                                         : uint4{kUnwritten};
      }
#pragma unroll
      for (uint32_t i = 0; i < kMost; ++i) {
        if (max(max(words[i].x, words[i].y), max(words[i].z, words[i].w)) == kUnwritten) continue;
        to[i * stride] = words[i];
        missing &= ~(1U << i);
      }
      __syncwarp();
      asked = kMost == kLongPoll && ptx::all(missing == all) ? missing & 1 : missing;
      return missing == 0;
    });
  }

  InFlight<Build::kStreams> in_flight_;
};

}  // namespace headrace::gpu
