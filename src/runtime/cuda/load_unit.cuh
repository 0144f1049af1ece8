// A load unit waits for each µop's dependencies and starts its copies. It waits for a copy to land only
// to keep the cap on bytes in flight.
#pragma once

#include <cstdint>

#include "isa/address.h"
#include "ptx/copy.cuh"
#include "runtime/cuda/memory_unit.cuh"

namespace headrace::gpu {

/// The latest tiles that a unit has requested, one a lane. Requests beyond what fills the memory system
/// gain nothing, and every message between SMs queues behind them.
template <uint32_t kStreams>
class InFlight {
 public:
  /// Waits until fewer than `most` tiles, at most 32, are on their way.
  __device__ __forceinline__ bool make_room(uint32_t most, Watch& watch) {
#pragma unroll 1
    for (; added_ - landed_ >= most; ++landed_) {
      StreamQueues& queues =
          local_memory().queues.streams[kStreams == 1 ? 0 : __shfl_sync(kAllLanes, own_stream_, landed_)];
      const uint32_t entry = __shfl_sync(kAllLanes, own_entry_, landed_);
      // If a later entry has taken its place, the barrier's phase says nothing, but it landed long ago.
      const auto has_landed = [&] {
        return ptx::load_acquire_shared(queues.started[entry % kQueueEntries]) != entry ||
               queues.landed.try_wait(entry);
      };
      if (!watch.soon(Obstacle::kCopy, has_landed)) return false;
    }
    return true;
  }

  __device__ void add(uint32_t stream, uint32_t entry) {
    const bool own = lane_id() == added_++ % kWarpSize;
    own_stream_ = own ? stream : own_stream_;
    own_entry_ = own ? entry : own_entry_;
  }

 private:
  uint32_t added_ = 0, landed_ = 0;
  uint32_t own_stream_ = 0, own_entry_ = 0;
};

template <uint32_t kStreams, bool kTraced>
class LoadUnit : MemoryUnit<kStreams, kTraced> {
 public:
  __device__ LoadUnit(const Core& core, uint32_t number) : MemoryUnit<kStreams, kTraced>(core, number) {}

  __device__ __forceinline__ void run() {
    while (this->take(request_)) {
      tracer_.issue(request_.step, request_.pc);
      const Uop& uop = core_.code[request_.pc];
      stream_ = kStreams == 1 ? 0 : uop.stream;
      if (uop.opcode == Opcode::kPrefetch) {
        prefetch(uop.memory);
      } else if (uop.opcode == Opcode::kLoadHandoff) {
        poll_handoff(uop.memory);
      } else if (uop.opcode == Opcode::kLoad) {
        copy_rows(uop.memory);
      } else if (uop.opcode == Opcode::kLoadTiles) {
        copy_tiles(uop.memory);
      } else {
        copy_pages(uop.memory);
      }
      tracer_.finish(request_);
    }
  }

 private:
  using MemoryUnit<kStreams, kTraced>::core_;
  using MemoryUnit<kStreams, kTraced>::watch_;
  using MemoryUnit<kStreams, kTraced>::tracer_;

  /// The granules that a lane has in flight while it polls. A short round sees the data sooner.
  static constexpr uint32_t kShortPoll = 3, kLongPoll = 11;

  __device__ StreamQueues& queues() const { return local_memory().queues.streams[stream_]; }

  __device__ __forceinline__ bool await_dependencies(const MemoryFields& fields) {
    const bool changes =
        core_.tensors[fields.tensor].stored || (fields.index != kNone && core_.tensors[fields.index].stored);
    // The local wait comes first, so that no core polls global memory before its own part is done.
    if (fields.after != 0) watch_.until(Obstacle::kStore, queues().stores, request_.ticket);
    if (changes) this->await_previous_step(request_.step);
    if (fields.wait != kNone) {
      const DeviceWord counter(core_.counter(fields.wait, request_.plane));
      const auto signals = static_cast<int32_t>(core_.dependencies[fields.wait].signals);
      const auto in_this_step = [&] {
        return static_cast<int32_t>(counter.load(cuda::memory_order_acquire) - request_.step * signals);
      };
      watch_.until_count(Obstacle::kCounter, in_this_step, signals);
    }
    tracer_.ready();
    return !watch_.stopped();
  }

  __device__ __forceinline__ bool await_entry(uint32_t entry) {
    return watch_.until(Obstacle::kSlot, queues().allocated, entry);
  }

  /// One lane calls this before it first touches an entry's barrier, whose phase it must then complete.
  __device__ ptx::Mbarrier& start(uint32_t entry) const {
    ptx::store_relaxed_shared(queues().started[entry % kQueueEntries], entry);
    return queues().landed[entry];
  }

  __device__ __forceinline__ void prefetch(const MemoryFields& fields) {
    tracer_.ready();
    for (uint32_t done = 0; done < fields.rows; done += kWarpSize) {
      const std::byte* from = this->row_start(fields, request_, done + lane_id(), request_.step);
      if (done + lane_id() < fields.rows)
        ptx::prefetch_bytes(from, this->row_granules(fields) * kGranuleBytes);
    }
  }

  __device__ __forceinline__ void copy_rows(const MemoryFields& fields) {
    const uint32_t row_bytes = this->row_granules(fields) * kGranuleBytes;
    if (!await_entry(request_.entry) || !await_dependencies(fields)) return;
    if (core_.tensors[fields.tensor].stored) ptx::fence_global_for_copies();
    ptx::fence_shared_for_copies();

    ptx::Mbarrier& landed = queues().landed[request_.entry];
    if (lane_id() == 0) start(request_.entry);
    for (uint32_t done = 0; done < fields.rows; done += kWarpSize) {
      const uint32_t row = done + lane_id();
      const std::byte* from = this->row_start(fields, request_, row, request_.step);
      if (watch_.stopped()) break;
      if (lane_id() == 0) landed.expect(min(fields.rows - done, kWarpSize) * row_bytes);
      __syncwarp();
      if (row < fields.rows) {
        ptx::copy_bytes(core_.arena(fields.place) + row * fields.place.pitch(), from, row_bytes, landed,
                        ptx::cache_policy(false));
      }
    }
    if (lane_id() == 0) landed.arrive();
  }

  /// What the tiles of one µop share.
  struct Run {
    const TensorMap* map;
    ptx::CachePolicy policy;
    TileShape tile;
    uint32_t element_bytes, tile_bytes, most_in_flight, plane_row;
  };

  /// The launch has ended if the watch has stopped.
  __device__ __forceinline__ Run begin_run(const MemoryFields& fields) {
    const LinkedTensor& tensor = core_.tensors[fields.tensor];
    const uint32_t element_bytes = bytes_of(tensor.layout.dtype);
    const Run run{.map = &core_.launch.maps[fields.tensor],
                  .policy = ptx::cache_policy(tensor.read_once),
                  .tile = tensor.tile,
                  .element_bytes = element_bytes,
                  .tile_bytes = tensor.tile.rows * tensor.tile.cols * element_bytes,
                  .most_in_flight = tensor.tiles_in_flight,
                  .plane_row = static_cast<uint32_t>(tensor.layout.first_row(request_.step, request_.plane))};
    if (await_dependencies(fields) && tensor.stored) ptx::fence_global_for_copies();
    return run;
  }

  __device__ __forceinline__ bool copy_tile(const Run& run, uint32_t entry, uint32_t row, uint32_t col) {
    const uint32_t since = tracer_.now();
    if (!await_entry(entry)) return false;
    tracer_.stalled(since);
    std::byte* const slot = slot_memory() + queues().slot_offsets[entry % kQueueEntries];
    ptx::fence_shared_for_copies();  // after the reads of the slot's last tile

    // The cap comes last, so that a copy follows closely on the one that made room for it.
    if (!in_flight_.make_room(run.most_in_flight, watch_)) return false;
    if (ptx::elect_one()) {
      ptx::Mbarrier& landed = start(entry);
      landed.arrive_and_expect(run.tile_bytes);
      ptx::copy_box(slot, run.map, run.plane_row + row, col * run.element_bytes / kLineBytes, landed,
                    run.policy);
    }
    __syncwarp();
    in_flight_.add(stream_, entry);
    return true;
  }

  __device__ __forceinline__ void copy_tiles(const MemoryFields& fields) {
    const Run run = begin_run(fields);
    if (watch_.stopped()) return;
    TileWalk walk(fields, run.tile);
#pragma unroll 1
    for (uint32_t i = 0; i < request_.entries; ++i, walk.advance()) {
      if (!copy_tile(run, request_.entry + i, request_.row + walk.row(), request_.col + walk.col())) return;
    }
  }

  __device__ __forceinline__ void copy_pages(const MemoryFields& fields) {
    const Run run = begin_run(fields);
    const uint32_t table_cols = core_.tensors[fields.index].layout.cols;
    if (watch_.stopped() ||
        !this->all_below(request_.entries > 0, request_.row + request_.entries - 1, table_cols))
      return;
    const int32_t* const table =
        core_.table_row(fields.index, request_.step, fields.index_row) + request_.row;
    const uint32_t pages = core_.tensors[fields.tensor].layout.rows / run.tile.rows;

    uint32_t own_page = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < request_.entries; ++i) {
      if (i % kWarpSize == 0) {
        const bool needed = i + lane_id() < request_.entries;
        if (needed) own_page = table[i + lane_id()];
        if (!this->all_below(needed, own_page, pages)) return;
      }
      if (!copy_tile(run, request_.entry + i, __shfl_sync(kAllLanes, own_page, i) * run.tile.rows,
                     request_.col))
        return;
    }
  }

  /// A team of lanes takes each row, so that all rows are in flight together.
  __device__ __forceinline__ void poll_handoff(const MemoryFields& fields) {
    const Teams teams(kWarpSize, fields.rows);
    const uint32_t granules = this->row_granules(fields), rank = teams.rank_of(lane_id());
    if (!await_entry(request_.entry)) return;

    for (uint32_t done = 0; done < fields.rows; done += teams.count()) {
      const uint32_t row = done + teams.team_of(lane_id());
      const auto* from =
          reinterpret_cast<const uint4*>(this->row_start(fields, request_, row, request_.step));
      auto* to = reinterpret_cast<uint4*>(core_.arena(fields.place) + row * fields.place.pitch());
      if (done == 0 && !await_dependencies(fields)) return;
      for (uint32_t start = 0; start < granules; start += kLongPoll * teams.size()) {
        const uint32_t first = start + rank;
        const uint32_t count =
            row < fields.rows && first < granules ? teams.team_of(granules - 1 - first) + 1 : 0;
        if (granules <= kShortPoll * teams.size()) {
          poll_granules<kShortPoll>(from + first, to + first, teams.size(), count);
        } else {
          poll_granules<kLongPoll>(from + first, to + first, teams.size(), count);
        }
      }
    }
    __syncwarp();
    if (lane_id() == 0 && !watch_.stopped()) start(request_.entry).arrive();
  }

  /// Copies `count` granules, `stride` apart, rereading each until all its words are written.
  template <uint32_t kMost>
  __device__ __forceinline__ void poll_granules(const uint4* from, uint4* to, uint32_t stride,
                                                uint32_t count) {
    uint32_t missing = (1U << min(count, kMost)) - 1;
    watch_.until(Obstacle::kHandoff, [&] {
      const uint4* const start = ptx::opaque(from);
      uint4 words[kMost];
#pragma unroll
      for (uint32_t i = 0; i < kMost; ++i) {
        words[i] = (missing >> i & 1) != 0 ? ptx::load_relaxed(start + i * stride) : uint4{kUnwritten};
      }
#pragma unroll
      for (uint32_t i = 0; i < kMost; ++i) {
        if (max(max(words[i].x, words[i].y), max(words[i].z, words[i].w)) == kUnwritten) continue;
        to[i * stride] = words[i];
        missing &= ~(1U << i);
      }
      return missing == 0;
    });
  }

  Request request_{};
  uint32_t stream_ = 0;
  InFlight<kStreams> in_flight_;
};

}  // namespace headrace::gpu
