// A load unit waits for each load's dependencies, and starts its copies as their entries are allocated.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "formats/unpack.h"
#include "runtime/cpu/core.h"
#include "runtime/cpu/memory.h"

namespace headrace::cpu {

void LoadPort::land(size_t index) {
  const Copy copy = std::exchange(in_flight[index], in_flight.back());
  in_flight.pop_back();
  for (uint32_t row = 0; row < copy.rows; ++row) {
    std::memcpy(copy.to.row<void>(row), copy.from.row<void>(row), copy.row_bytes);
  }
  in_flight_bytes -= copy.tile_bytes;
  --copy.entry->pending;
}

namespace {

/// Copies words from `first` up to `end` or the first unwritten one, and returns where it stopped.
uint32_t read_handoff(uint32_t* from, std::byte* to, uint32_t first, uint32_t end) {
#pragma GCC unroll 4
  for (size_t i = first; i < end; ++i) {
    const uint32_t word = std::atomic_ref(from[i]).load(std::memory_order_acquire);  // see write_handoff
    if (word == kUnwritten) return i;
    std::memcpy(to + i * sizeof word, &word, sizeof word);
  }
  return end;
}

/// One load, from when it reaches the front of its unit.
class Load {
 public:
  Load(Core& core, Unit& unit, LoadPort& port)
      : core_(core),
        unit_(unit),
        port_(port),
        request_(port.loads.front()),
        fields_(request_.uop->memory),
        tensor_(core.memory.tensors[fields_.tensor]),
        stream_(core.streams[request_.uop->stream]) {}

  Task run() {
    const Opcode opcode = request_.uop->opcode;
    if (opcode == Opcode::kPrefetch) {
      unit_.tracer.ready();
      co_return;  // handlers prefetch their next tile, and nothing more helps on a CPU
    }

    if (tensor_.stored || (fields_.index != kNone && core_.memory.tensors[fields_.index].stored)) {
      co_await core_.previous_step(unit_, request_.step);
    }
    co_await unit_.until(WaitReason::kStore,
                         [this] { return stream_.stores_done >= request_.stores_before; });
    if (fields_.wait != kNone)
      co_await unit_.until(WaitReason::kCounter, [this] { return is_signalled(core_, unit_, request_); });
    unit_.tracer.ready();

    switch (opcode) {
      case Opcode::kLoadMulticast:  // each core reads the tiles where they lie
      case Opcode::kLoadPicked:
      case Opcode::kLoadTiles: co_await load_tiles(); break;
      case Opcode::kLoadPages: co_await load_pages(); break;
      case Opcode::kLoadHandoff: co_await load_handoff(); break;
      default: co_await load_place();
    }
  }

 private:
  /// Waits for the control unit to allocate the load's entry number `index`.
  auto allocation(uint32_t index) {
    return unit_.until(WaitReason::kSlot, [this, index] { return stream_.allocated > number_of(index); });
  }

  auto room_in_flight() {
    return unit_.until(WaitReason::kCopy, [this] {
      return port_.in_flight_bytes + tile_bytes_ <= core_.globals.program.in_flight_bytes;
    });
  }

  uint64_t number_of(uint32_t index) const {
    return request_.first_entry + uint64_t{index} * entry_stride(fields_);
  }

  Entry& entry(uint32_t index) const { return stream_.entry(number_of(index)); }

  /// The plane from an element on, or if it is packed, from the atom of that element.
  Matrix source(uint32_t row, uint32_t col) const {
    const Layout& layout = tensor_.layout;
    return {tensor_.at(request_.step, request_.origin.plane, row - row % layout.band_rows(), col),
            size_t{tensor_.pitch} * layout.band_rows(), layout.dtype, layout.encoding};
  }

  Matrix slot_of(const Entry& entry) const {
    const Layout& layout = tensor_.layout;
    return {core_.slot_of(entry, tensor_.tile, layout.dtype).data, layout.offset_of(tensor_.tile.cols),
            layout.dtype, layout.encoding};
  }

  void start(const Copy& copy) {
    ++copy.entry->pending;
    port_.in_flight_bytes += copy.tile_bytes;
    port_.in_flight.push_back(copy);
    if (core_.fuzz_mode == FuzzMode::kOff) port_.land(0);
  }

  Task load_place() {
    co_await allocation(0);
    const uint32_t bytes = tensor_.clip(request_.origin.col, moved_bytes(fields_));
    // Under fuzzing, each row lands at a time of its own.
    const bool is_one_copy =
        core_.fuzz_mode == FuzzMode::kOff && fields_.index == kNone && !is_packed(tensor_.layout.encoding);
    const uint32_t rows = is_one_copy ? fields_.rows : 1;
    for (uint32_t row = 0; row < fields_.rows; row += rows) {
      const std::optional<uint32_t> from = resolve_row(core_, unit_, request_, row);
      if (!from) co_await core_.fault(unit_, WaitReason::kBadIndex);
      const Matrix to = core_.at(fields_.place).from(row, 0);
      if (core_.fuzz_mode == FuzzMode::kOn) poison(to.data, moved_bytes(fields_));
      const Matrix first = source(*from, request_.origin.col);
      if (is_packed(first.encoding)) {
        formats::widen_row(first.encoding, first.data, *from % kAtomRows, fields_.cols, to.row<uint16_t>(0));
      } else {
        start({first, to, rows, bytes, &entry(0)});
      }
    }
    --entry(0).pending;
  }

  Task load_handoff() {
    co_await allocation(0);
    const uint32_t words = moved_bytes(fields_) / 4;
    for (uint32_t row = 0; row < fields_.rows; ++row) {
      auto* from = source(request_.origin.row + row, request_.origin.col).row<uint32_t>(0);
      auto* to = core_.at(fields_.place).row<std::byte>(row);
      if (core_.fuzz_mode == FuzzMode::kOn) poison(to, moved_bytes(fields_));
      uint32_t copied = 0;
      co_await unit_.until(WaitReason::kHandoff, [&] {
        copied = read_handoff(from, to, copied, words);
        return copied == words;
      });
    }
    --entry(0).pending;
  }

  Task load_tiles() {
    const TileWalk walk(fields_, tensor_.tile);
    for (uint32_t index = 0; index < request_.tiles.count; ++index) {
      const Corner corner = walk.corner_of(request_.tiles.first + index);
      co_await allocation(index);
      co_await room_in_flight();
      const Corner own{request_.origin.row + corner.row, request_.origin.col + corner.col};
      request_.uop->opcode == Opcode::kLoadPicked ? send_picked(entry(index), {fields_, own})
                                                  : send_tile(entry(index), own);
    }
  }

  void send_picked(Entry& to, const PickedTile& tile) {
    const uint32_t slab = slab_of(core_, request_, tile);
    if (tile.has_slab(slab, tensor_.layout)) return send_tile(to, tile.corner_in(slab));
    to.is_cut_short = request_.entries == 1;
    to.shape = tensor_.tile;
    to.tile = slot_of(to);
    std::memset(to.tile.data, 0, tile_bytes_);
    --to.pending;
  }

  Task load_pages() {
    const Tensor& table = core_.memory.tensors[fields_.index];
    const uint32_t across = tiles_per_page(fields_, tensor_.tile);
    for (uint32_t index = 0; index < request_.entries; ++index) {
      const uint32_t position = request_.tiles.first + index / across;
      if (!check_index(unit_, position, table.layout.cols))
        co_await core_.fault(unit_, WaitReason::kBadIndex);
      const int32_t page = table.entry(request_.step, fields_.index_row, position);
      if (!check_index(unit_, page, tensor_.layout.rows / tensor_.tile.rows)) {
        co_await core_.fault(unit_, WaitReason::kBadIndex);
      }
      co_await allocation(index);
      co_await room_in_flight();
      send_tile(entry(index),
                {page * tensor_.tile.rows, request_.origin.col + index % across * tensor_.tile.cols});
    }
  }

  // Without fuzzing, the handler reads the tensor in place, and so later than a copy would. No correct
  // program can tell: only the handler sees that a tile has landed, so any store that is ordered after the
  // copy is also ordered after the handler.
  void send_tile(Entry& to, Corner corner) {
    const auto [row, col] = corner;
    const Layout& layout = tensor_.layout;
    const TileShape shape = tensor_.tile;
    const Matrix from = source(row, col);

    to.shape = shape;
    if (core_.fuzz_mode == FuzzMode::kOff && tensor_.holds_tile(from.data, col)) {
      to.tile = from;
    } else {
      to.tile = slot_of(to);
      if (core_.fuzz_mode == FuzzMode::kOn) poison(to.tile.data, tile_bytes_);
      const uint32_t rows = std::min(shape.rows, layout.rows - row);
      const uint32_t cols = std::min(shape.cols, layout.cols - col);
      start({from, to.tile, ceil_div(rows, layout.band_rows()), layout.offset_of(cols), &to, tile_bytes_});
    }
    --to.pending;
  }

  Core& core_;
  Unit& unit_;
  LoadPort& port_;
  const Request& request_;
  const MemoryFields& fields_;
  const Tensor& tensor_;
  StreamQueues& stream_;
  uint32_t tile_bytes_ = tensor_.tile.bytes_in(tensor_.layout);
};

}  // namespace

Task run_load_unit(Core& core, Unit& unit, LoadPort& port) {
  for (;; port.loads.pop()) {
    co_await next_request(core, unit, port.loads);
    if (port.loads.empty()) co_return;
    const Request& request = port.loads.front();
    unit.record = request.record();
    unit.tracer.issue(request.step, request.pc);
    Load load(core, unit, port);
    co_await load.run();
    unit.tracer.finish(request.origin, request.entries);
  }
}

}  // namespace headrace::cpu
