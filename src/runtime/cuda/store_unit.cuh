// A store unit writes one stream's results. Small results use ordinary stores, which arrive sooner than a
// bulk copy and its fence. The decode kernel has no results that are large enough for bulk copies.
#pragma once

#include <cstdint>

#include "ops/apply/gpu_store.cuh"
#include "runtime/cuda/decode.cuh"
#include "runtime/cuda/in_flight.cuh"
#include "runtime/cuda/memory_unit.cuh"
#include "runtime/cuda/peers.cuh"
#include "runtime/cuda/ring.cuh"

namespace headrace::gpu {

template <class Build>
class StoreUnit : MemoryUnit<Build, NoExitHook> {
  using Base = MemoryUnit<Build, NoExitHook>;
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
      if constexpr (Build::kHasRanks) find_replicas();
      const bool is_bulky = Build::kManyRows && uop_.opcode == Opcode::kStore &&
                            this->row_granules() >= kBulkyRow &&
                            fields().rows * this->row_granules() >= kBulkyPlace;
      if (Build::kWide && uop_.opcode == Opcode::kStoreTiles) {
        store_panels();
      } else if (Build::kStreams == 1 && uop_.opcode == Opcode::kStorePicked) {
        write_back();
      } else if (Build::kHasStoreOperators && uop_.opcode >= Opcode::kFirstStoreOperator) {
        store_via();
      } else if (is_bulky) {
        to_each_replica([&] { start_bulk_stores(); });
      } else {
        store_place(uop_.opcode == Opcode::kStoreHandoff);
      }
      signal_done(is_bulky);
      tracer_.finish(request_);
    }
  }

 private:
  static constexpr uint32_t kBatch = 4, kBlockBatch = 8;
  static constexpr uint32_t kBulkyRow = Build::kWide ? 32 : 128, kBulkyPlace = 1024;  // in granules

  /// A store.handoff marks the next step's copy unwritten, and then writes this step's.
  enum class Pass : uint8_t { kBoth, kMark, kWrite };

  __device__ __forceinline__ static void put(void* to, uint4 words) {
    ptx::store_relaxed<Build::kHasRanks>(to, words);
  }

  /// The addresses are on their way while the unit waits for the result.
  __device__ __forceinline__ void find_replicas() {
    const Peers& peers = core_.launch.peers;
    replica_ = address_by_lane(peers.tensors[fields().tensor]);
    counters_ = fields().signal == kNone ? nullptr : address_by_lane(peers.dependencies[fields().signal]);
  }

  /// Points tensor_ at each replica in turn.
  template <class Store>
  __device__ __forceinline__ void to_each_replica(Store store) {
    if constexpr (Build::kHasRanks) {
      for_each_replica(core_.launch.peers, replica_, [&](std::byte* data) {
        this->tensor_.data = data;
        store();
      });
    } else {
      store();
    }
  }

  /// With several ranks, all replicas of a handoff are marked before the wait for the result.
  __device__ __forceinline__ void store_place(bool handoff) {
    if constexpr (Build::kHasRanks) {
      if (handoff) to_each_replica([&] { store_pass<Pass::kMark>(true); });
      to_each_replica([&] { store_pass<Pass::kWrite>(handoff); });
    } else {
      store_pass<Pass::kBoth>(handoff);
    }
  }

  template <Pass kPass>
  __device__ __forceinline__ void store_pass(bool handoff) {
    if (Build::kTier == Tier::kBatch && fields().rows >= kBatch && fields().index == kNone) {
      store_block<kPass>(handoff);
    } else {
      store_rows<kPass>(handoff);
    }
  }

  __device__ __forceinline__ void store_via() {
    if constexpr (Build::kHasStoreOperators) {
      const auto view_of = [](std::byte* first, const LinkedTensor& tensor) {
        return View{first, tensor.pitch, tensor.layout.dtype == DType::kBf16};
      };
      // An operator without some link has tensor 0 in its place.
      const auto link = [&](uint16_t id) {
        const LinkedTensor tensor = core_.tensors[id];
        return view_of(row_of(tensor, request_.step, 0, 0), tensor);
      };
      op::GpuStore on{
          .piece = {request_.row, fields().rows, request_.col, fields().cols},
          .in = {this->place_row(0), fields().place.pitch(), fields().place.dtype() == DType::kBf16},
          .out = view_of(this->row_start(0, request_.step), this->tensor_),
          .links = {link(fields().first_link), link(fields().second_link)}};
      watch_.until(WaitReason::kResult, queues_.tokens, request_.ticket);
      tracer_.ready();
      Build::Handlers::store(uop_, on, [&](auto ready) { watch_.until(WaitReason::kOperator, ready); });
    }
  }

  /// Returns once the place has been read. A lane takes each row.
  __device__ __forceinline__ void start_bulk_stores() {
    this->check_index();
    watch_.until(WaitReason::kResult, queues_.tokens, request_.ticket);
    tracer_.ready();
    ptx::fence_shared_for_copies();
    ptx::fence_global_for_copies();
#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += kWarpSize) {
      const uint32_t row = done + lane_id();
      std::byte* const to = this->row_start(row, request_.step + fields().next);
      if (row < fields().rows)
        ptx::store_bytes(to, this->place_row(row), this->row_granules() * kGranuleBytes);
      __syncwarp();
    }
    ptx::await_sources();
    __syncwarp();
  }

  template <Pass kPass>
  __device__ __forceinline__ void store_rows(bool handoff) {
    const Teams teams(kWarpSize, fields().rows);
    const uint32_t granules = this->row_granules(), rank = teams.rank_of(lane_id());
    const uint32_t substitute = handoff ? kWrittenNan : kUnwritten;
    const auto written = [&](uint32_t word) { return word == kUnwritten ? substitute : word; };
    this->check_index();

#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += teams.count()) {
      // All that does not need the result is done before the wait for it.
      const uint32_t row = done + teams.team_of(lane_id()), end = row < fields().rows ? granules : 0;
      const auto* from = reinterpret_cast<const uint4*>(this->place_row(row));
      auto* to = reinterpret_cast<uint4*>(this->row_start(row, request_.step + fields().next));
      if (handoff && kPass != Pass::kWrite) {
        // The previous step has closed, so nobody reads this copy until this step has too.
        auto* idle = reinterpret_cast<uint4*>(this->row_start(row, request_.step + 1));
#pragma unroll 1
        for (uint32_t i = rank; i < end; i += teams.size())
          put(idle + i, {kUnwritten, kUnwritten, kUnwritten, kUnwritten});
      }
      if constexpr (kPass == Pass::kMark) {
        __syncwarp();
        continue;
      }
      watch_.until(WaitReason::kResult, queues_.tokens, request_.ticket);
      if (done == 0) tracer_.ready();
      uint32_t i = rank;
      if (Build::kManyRows && !handoff) {
#pragma unroll 1
        for (; i + (kBatch - 1) * teams.size() < end; i += kBatch * teams.size()) {
          copy_batch([&](uint32_t j) { return from[i + j * teams.size()]; },
                     [&](uint32_t j, uint4 words) { put(to + i + j * teams.size(), words); });
        }
        __syncwarp();
      }
#pragma unroll 1
      for (; i < end; i += teams.size()) {
        const uint4 words = from[i];
        put(to + i, {written(words.x), written(words.y), written(words.z), written(words.w)});
      }
    }
  }

  /// For many short rows. Neighbouring lanes write neighbouring granules, and several rows are on their way.
  template <Pass kPass>
  __device__ __forceinline__ void store_block(bool handoff) {
    const uint32_t granules = this->row_granules();
    const Teams teams(kWarpSize, kWarpSize >> min(32 - __clz(static_cast<int>(granules - 1)), 5));
    const uint32_t own_row = teams.team_of(lane_id()), rank = teams.rank_of(lane_id());
    const uint32_t from_stride = teams.count() * fields().place.pitch();
    const uint64_t to_stride = uint64_t{teams.count()} * this->tensor_.pitch;
    const auto turns_from = [&](uint32_t row) {
      return static_cast<int32_t>((teams.size() * (fields().rows - row) + kWarpSize - 1) / kWarpSize);
    };
    const int32_t turns = turns_from(0), own_turns = own_row < fields().rows ? turns_from(own_row) : 0;
    const auto fill = [&](std::byte* first, auto changed) {
#pragma unroll 1
      for (uint32_t start = 0; start < granules; start += kWarpSize) {
        const std::byte* from = this->place_row(own_row) + (start + rank) * kGranuleBytes;
        std::byte* to = first + (start + rank) * kGranuleBytes;
        int32_t left = start + rank < granules ? own_turns : 0;
#pragma unroll 1
        for (int32_t done = 0; done < turns; done += kBlockBatch, left -= kBlockBatch) {
          copy_batch<kBlockBatch>(
              [&](int32_t j) {
                return j < left ? *reinterpret_cast<const uint4*>(from + j * from_stride) : uint4{};
              },
              [&](int32_t j, uint4 words) {
                if (j < left) put(to + j * to_stride, changed(words));
              });
          from += kBlockBatch * from_stride;
          to += kBlockBatch * to_stride;
        }
      }
      __syncwarp();
    };
    if (handoff && kPass != Pass::kWrite) {
      fill(this->row_start(own_row, request_.step + 1),
           [](uint4 /*words*/) { return uint4{kUnwritten, kUnwritten, kUnwritten, kUnwritten}; });
    }
    if (kPass == Pass::kMark) return;
    std::byte* const first = this->row_start(own_row, request_.step + fields().next);
    watch_.until(WaitReason::kResult, queues_.tokens, request_.ticket);
    tracer_.ready();
    if (!handoff) return fill(first, [](uint4 words) { return words; });
    const auto written = [](uint32_t word) { return word == kUnwritten ? kWrittenNan : word; };
    fill(first, [&](uint4 words) {
      return uint4{written(words.x), written(words.y), written(words.z), written(words.w)};
    });
  }

  __device__ __forceinline__ void store_panels() {
    const Layout& layout = this->tensor_.layout;
    const std::byte* const own = this->tensor_.data;
    const uint32_t step = request_.step + fields().next;
    const uint32_t first_row = static_cast<uint32_t>(layout.first_row(step, request_.plane)) + request_.row;
    const uint32_t first_line = request_.col * this->element_bytes() / kLineBytes;
    // The copy engine stores whole panels, so it may overwrite only a row's padding.
    const bool ends_row = request_.col + fields().cols == layout.cols;
    const uint32_t whole_lines = ends_row ? request_.entries : this->row_granules() / kLineGranules;
    RingCursor slot(core_.launch, request_.slot);
#pragma unroll 1
    for (uint32_t number = 0; number < request_.entries; ++number, slot.advance(1)) {
      const uint32_t entry = request_.entry + number;
      watch_.until(WaitReason::kResult, local_memory().queues.given, given_++);
      if (number == 0) {
        tracer_.ready();
        ptx::fence_global_for_copies();  // after ordinary accesses to what the panels replace
      }
      // Nobody waits for this entry to land, but its barrier's phase must advance, and be seen to.
      ptx::as_one([&] { start_entry(queues_, entry).arrive(); });
      while (!ptx::all(queues_.landed.test(entry))) {
      }
      to_each_replica([&] {
        // Only the rank's own replica has a tensor map.
        const bool has_map = !Build::kHasRanks || ptx::all(this->tensor_.data == own);
        if (has_map && fields().rows == kPanelRows && number < whole_lines) {
          const TensorMap* const map = &core_.launch.maps[core_.launch.tensor_count + fields().tensor];
          ptx::as_one([&] {
            ptx::store_box(map, first_row, first_line + number, slot.data());
            ptx::await_sources();
          });
        } else {
          store_part({slot.data()}, number, step);
        }
      });
      release(entry);
    }
    if (uop_.recv == 0) return;  // the next signal waits for an early store's copies
    ptx::as_one([] { ptx::await_stored(); });
    watch_.until(WaitReason::kResult, queues_.tokens, request_.ticket);
  }

  /// Frees a slot on behalf of the compute warps.
  __device__ __forceinline__ void release(uint32_t entry) {
    if (lane_id() < kComputeWarps / Build::kStreams) queues_.released[entry].arrive();
    __syncwarp();
  }

  /// A tile's copy starts before the previous tile's has read its slot. Only the step's end waits for them to
  /// land, since nothing in the step may read them.
  __device__ __forceinline__ void write_back() {
    const TileWalk walk(fields(), this->tensor_.tile);
    const int32_t last = fields().range.last == 0 ? INT32_MAX : static_cast<int32_t>(request_.row);
    const uint32_t count = tiles_between(0, last, walk.count()).count;
    tracer_.ready();
    if (count == 0) return;
    RingCursor slot(core_.launch, request_.slot);
    Box own;
#pragma unroll 1
    for (uint32_t number = 0; number < count; ++number, slot.advance(1)) {
      if (number % kWarpSize == 0) {
        const Corner corner = walk.corner_of(min(number + lane_id(), count - 1));
        own = picked_box(core_, fields(), this->tensor_, request_, {fields().row + corner.row, corner.col});
      }
      const Box box{ptx::from_lane(number, own.row), ptx::from_lane(number, own.line)};
      const uint32_t entry = request_.entry + number;
      watch_.until(WaitReason::kResult, local_memory().queues.given, given_++);
      const std::byte* const from =
          Build::kWide ? slot.data() : arena_at(queues_.slot_offsets[entry % kQueueEntries]);
      ptx::as_one([&] {
        if (box.line != kPastEveryRow)
          ptx::store_box(&core_.launch.maps[fields().tensor], box.row, box.line, from);
        ptx::await_sources<1>();
      });
      if (number != 0) release(entry - 1);
    }
    ptx::as_one([] { ptx::await_sources(); });
    release(request_.entry + count - 1);
  }

  /// Eight lanes take each row of a panel.
  __device__ __forceinline__ void store_part(const Tile& tile, uint32_t number, uint32_t step) {
    constexpr uint32_t kRowsAtOnce = kWarpSize / kLineGranules;
    const uint32_t own_row = lane_id() / kLineGranules, granule = lane_id() % kLineGranules;
    const uint32_t rows = number * kLineGranules + granule < this->row_granules() ? fields().rows : 0;
    std::byte* to = this->row_start(own_row, step) + number * kLineBytes + granule * kGranuleBytes;
#pragma unroll 1
    for (uint32_t done = 0; done < fields().rows; done += kBatch * kRowsAtOnce) {
      const auto row = [&](uint32_t j) { return done + j * kRowsAtOnce + own_row; };
      copy_batch(
          [&](uint32_t j) {
            return *reinterpret_cast<const uint4*>(tile.row(row(j), kPanelRows).granule(granule));
          },
          [&](uint32_t j, uint4 words) {
            if (row(j) < rows) put(to, words);
            to += uint64_t{kRowsAtOnce} * this->tensor_.pitch;
          });
    }
    __syncwarp();
  }

  /// A lone warp needs several granules on their way to keep up.
  template <uint32_t kCount = kBatch, class Read, class Write>
  __device__ __forceinline__ static void copy_batch(Read read, Write write) {
    uint4 batch[kCount];
#pragma unroll
    for (uint32_t j = 0; j < kCount; ++j) batch[j] = read(j);
#pragma unroll
    for (uint32_t j = 0; j < kCount; ++j) write(j, batch[j]);
  }

  __device__ __forceinline__ void signal_done(bool is_in_flight) {
    stores_ = stores_.plus(1);
    queues_.stores.publish(stores_);
    if (is_in_flight || (Build::kWide && fields().signal != kNone)) {
      ptx::await_stored();
      __syncwarp();
    }
    if (fields().signal == kNone) return;
    if constexpr (Build::kHasRanks) {
      signal_ranks(core_.launch.peers,
                   counters_ == nullptr ? nullptr : counters_ + request_.plane * kCounterStride);
    } else {
      const DeviceWord counter = this->counter_of(core_.dependencies[fields().signal]);
      ptx::as_one([&] { counter.fetch_add(1, cuda::memory_order_release); });
    }
  }

  /// A rank's last store unit to arrive tells the host and any other ranks, and checks for a cancellation.
  __device__ __forceinline__ void close_step() {
    if (given_ != 0) {
      ptx::await_stored();
      __syncwarp();
    }
    const DeviceWord closings(core_.launch.status->closings);
    if (core_.launch.skips_host) {  // the kernel's end then orders its stores
      ptx::as_one([&] { closings.fetch_add(1, cuda::memory_order_relaxed); });
      return;
    }
    const uint32_t next_step = request_.step + 1;
    bool last = false;
    ptx::as_one([&] {
      const uint32_t before = closings.fetch_add(1, cuda::memory_order_acq_rel);
      last = before + 1 == closings_before(next_step, Build::kStreams);
      if (last) HostWord(core_.launch.host->closed_steps).store(next_step, cuda::memory_order_release);
    });
    if (ptx::all(!last)) return;
    if constexpr (Build::kHasRanks) {
      DeviceStatus* const status = address_by_lane(*core_.launch.peers.statuses);
      signal_ranks(core_.launch.peers, status == nullptr ? nullptr : &status->rank_closings);
    }
    watch_.check(WaitReason::kNothing, true);
  }

  StreamQueues& queues_;
  Tally stores_;
  uint32_t given_ = 0;  // the tiles that it has had from the compute warps
  // With several ranks, lane r has the addresses on rank r of the µop's tensor and dependency, or null.
  std::byte* replica_ = nullptr;
  uint32_t* counters_ = nullptr;
};

}  // namespace headrace::gpu
