// A load unit waits for each µop's dependencies and starts its copies. It waits for a copy to land only
// to keep the cap on bytes in flight.
#pragma once

#include <cstdint>

#include "isa/address.h"
#include "ptx/copy.cuh"
#include "runtime/cuda/memory_unit.cuh"

namespace headrace::gpu {

/// The tiles that a unit has requested and not yet seen land, oldest first, one a lane. Requests beyond
/// what fills the memory system gain nothing, and every message between SMs queues behind them.
class InFlight {
 public:
  __device__ __forceinline__ bool make_room(uint32_t bytes, uint32_t cap, Watch& watch) {
    while (bytes_ + bytes > cap || added_ - removed_ == kWarpSize) {
      StreamQueues& queues = local_memory().queues.streams[__shfl_sync(kAllLanes, own_stream_, removed_)];
      const uint32_t entry = __shfl_sync(kAllLanes, own_entry_, removed_), at = entry % kQueueEntries;
      // If a later entry has taken its place, the barrier's phase says nothing, but it landed long ago.
      const auto landed = [&] {
        return ptx::load_acquire_shared(queues.started[at]) != entry ||
               queues.landed[at].try_wait(entry / kQueueEntries);
      };
      if (!watch.until(Obstacle::kCopy, landed)) return false;
      bytes_ -= __shfl_sync(kAllLanes, own_bytes_, removed_++);
    }
    return true;
  }

  __device__ void add(uint32_t stream, uint32_t entry, uint32_t bytes) {
    bytes_ += bytes;
    if (lane_id() != added_++ % kWarpSize) return;
    own_stream_ = stream;
    own_entry_ = entry;
    own_bytes_ = bytes;
  }

 private:
  uint32_t added_ = 0, removed_ = 0, bytes_ = 0;
  uint32_t own_stream_ = 0, own_entry_ = 0, own_bytes_ = 0;
};

template <uint32_t kStreams>
class LoadUnit : MemoryUnit<kStreams> {
 public:
  __device__ LoadUnit(const Core& core, uint32_t number) : MemoryUnit<kStreams>(core, number) {}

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
      } else {
        copy_tiles(uop.memory, uop.opcode == Opcode::kLoadPages);
      }
      tracer_.finish(request_);
    }
  }

 private:
  using MemoryUnit<kStreams>::core_;
  using MemoryUnit<kStreams>::watch_;
  using MemoryUnit<kStreams>::tracer_;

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
      int32_t seen = 0;
      const auto complete = [&] {
        seen = static_cast<int32_t>(counter.load(cuda::memory_order_acquire) - request_.step * signals);
        return seen >= signals;
      };
      watch_.until(Obstacle::kCounter, complete, seen, signals);
    }
    tracer_.ready();
    return !watch_.stopped();
  }

  __device__ __forceinline__ bool await_entry(uint32_t entry) {
    return watch_.until(Obstacle::kSlot, queues().allocated, entry + 1);
  }

  /// One lane calls this before it first touches an entry's barrier, whose phase it must then complete.
  __device__ ptx::Mbarrier& start(uint32_t entry) const {
    ptx::store_relaxed_shared(queues().started[entry % kQueueEntries], entry);
    return queues().landed[entry % kQueueEntries];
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

    ptx::Mbarrier& landed = queues().landed[request_.entry % kQueueEntries];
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

  __device__ __forceinline__ void copy_tiles(const MemoryFields& fields, bool paged) {
    if (!await_dependencies(fields)) return;
    const LinkedTensor tensor = core_.tensors[fields.tensor];
    if (tensor.stored) ptx::fence_global_for_copies();
    if (paged && !this->all_below(request_.entries > 0, request_.row + request_.entries - 1,
                                  core_.tensors[fields.index].layout.cols)) {
      return;
    }

    const TensorMap* const map = &core_.launch.maps[fields.tensor];
    const ptx::CachePolicy policy = ptx::cache_policy(tensor.read_once);
    const uint32_t element_bytes = bytes_of(tensor.layout.dtype);
    const uint32_t tile_bytes = tensor.tile.rows * tensor.tile.cols * element_bytes;
    const auto plane_row = static_cast<uint32_t>(tensor.layout.first_row(request_.step, request_.plane));
    TileWalk walk(fields, tensor.tile);
    uint32_t own_page = 0;  // the warp looks up 32 pages at a time

#pragma unroll 1
    for (uint32_t i = 0; i < request_.entries; ++i, walk.advance()) {
      uint32_t row = request_.row + walk.row();
      if (paged) {
        if (i % kWarpSize == 0 && !look_up_pages(fields, i, tensor.layout.rows / tensor.tile.rows, own_page))
          return;
        row = __shfl_sync(kAllLanes, own_page, i) * tensor.tile.rows;
      }
      const uint32_t line = (request_.col + walk.col()) * element_bytes / kLineBytes,
                     entry = request_.entry + i;

      const uint32_t since = tracer_.now();
      if (!await_entry(entry)) return;
      tracer_.stalled(since);
      std::byte* const slot = slot_memory() + queues().slot_offsets[entry % kQueueEntries];
      ptx::fence_shared_for_copies();  // after the reads of the slot's last tile
      if (!in_flight_.make_room(tile_bytes, core_.launch.in_flight_bytes, watch_)) return;
      if (lane_id() == 0) {
        ptx::Mbarrier& landed = start(entry);
        landed.arrive_and_expect(tile_bytes);
        ptx::copy_box(slot, map, plane_row + row, line, landed, policy);
      }
      __syncwarp();
      in_flight_.add(stream_, entry, tile_bytes);
    }
  }

  __device__ __forceinline__ bool look_up_pages(const MemoryFields& fields, uint32_t done, uint32_t pages,
                                                uint32_t& own_page) {
    const bool needed = done + lane_id() < request_.entries;
    if (needed)
      own_page =
          core_.table_row(fields.index, request_.step, fields.index_row)[request_.row + done + lane_id()];
    return this->all_below(needed, own_page, pages);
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
      uint4 words[kMost];
#pragma unroll
      for (uint32_t i = 0; i < kMost; ++i) {
        words[i] = (missing >> i & 1) != 0 ? ptx::load_relaxed(from + i * stride) : uint4{kUnwritten};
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
  InFlight in_flight_;
};

}  // namespace headrace::gpu
