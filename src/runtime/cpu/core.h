// One virtual core during one launch: its units, and the queues between them.
// One thread at a time runs a core, so only what is in Globals needs atomics.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "isa/address.h"
#include "isa/cpu_handler.h"
#include "runtime/cpu/globals.h"
#include "runtime/cpu/unit.h"

namespace headrace::cpu {

/// The steps [first, end) of a launch.
struct Steps {
  uint64_t first = 0, end = 0;
};

/// A memory µop on its way from the control unit to a load or store unit, with the registers applied.
struct Request {
  const Uop* uop = nullptr;  // null marks the end of a step
  uint32_t pc = 0;
  uint64_t step = 0;
  Origin origin{};
  PageRange tiles{};
  uint64_t first_entry = 0;  // where its entries start in the stream's queue
  uint32_t entries = 0;
  uint64_t stores_before = 0;  // of a load: how many of the stream's stores must be done, for `after`

  UnitRecord record() const { return {.pc = pc, .step = static_cast<uint32_t>(step)}; }
};

/// The requests at one unit. The front one stays in the queue until it is done.
class RequestQueue {
 public:
  bool empty() const { return head_ == tail_; }
  bool full() const { return tail_ - head_ == kUnitDepth; }
  const Request& front() const { return requests_[head_ % kUnitDepth]; }
  void push(const Request& request) { requests_[tail_++ % kUnitDepth] = request; }
  void pop() { ++head_; }

 private:
  std::array<Request, kUnitDepth> requests_;
  uint64_t head_ = 0, tail_ = 0;
};

/// A place or a tile in the queue to a compute stream.
struct Entry {
  uint32_t pending = 0;   // copies that have not landed, plus one until all have started
  uint32_t slot_bit = 0;  // zero for a place, unless it is for the first stream of a wide program
  TileShape shape{};
  Matrix tile{};
  bool is_result = false;     // a panel or a changed tile that the store unit has yet to read
  bool is_cut_short = false;  // as in Context
};

/// The queues between the memory core and one compute stream. Counts start with the launch.
struct StreamQueues {
  std::array<Entry, kQueueEntries> entries;
  uint64_t allocated = 0, consumed = 0, released = 0;  // counts of entries
  uint64_t tokens = 0;                                 // sent by compute µops and not yet taken by stores
  uint64_t stores_dispatched = 0, stores_done = 0;
  uint32_t skipping = 0;  // the loads of the current weave that are still to be cut short
  RequestQueue stores;
  std::optional<uint32_t> task;  // the pc of one that is claimed and not begun, or kNoTask
  uint32_t first_open = 0;       // the first of its groups in the current pool that may have tasks left

  Entry& entry(uint64_t number) { return entries[number % kQueueEntries]; }
};

/// Rows on their way from global memory.
struct Copy {
  Matrix from, to;
  uint32_t rows = 0, row_bytes = 0;
  Entry* entry = nullptr;
  uint32_t tile_bytes = 0;  // what it counts towards the cap on bytes in flight
};

struct LoadPort {
  RequestQueue loads;
  std::vector<Copy> in_flight;
  uint32_t in_flight_bytes = 0;

  /// Carries out `in_flight[index]`.
  void land(size_t index);
};

struct Core {
  /// `local` has local_bytes() bytes, and starts on a line.
  Core(Globals& shared, uint32_t number, std::byte* local, Steps launch, FuzzMode mode);
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

  /// The slots, the arena and each stream's workspace.
  static uint64_t local_bytes(const Program& program);

  Matrix at(Place place) const { return {arena + place.offset(), place.pitch(), place.dtype()}; }
  bool done() const;

  Matrix slot_of(const Entry& entry, TileShape shape, DType dtype) const;

  /// Frees the oldest entries that nothing needs any longer.
  void reclaim(StreamQueues& stream);

  /// `co_await` it to end the launch at a bad address or index. It never returns.
  auto fault(Unit& unit, WaitReason reason) {
    globals.end(Ending::kFault);
    return unit.until(reason, [] { return false; });
  }

  /// `co_await` it for the closing of the step before `step`.
  auto previous_step(Unit& unit, uint64_t step) {
    return unit.until(WaitReason::kPreviousStep, [this, step] { return globals.have_closed(step); });
  }

  Globals& globals;
  uint32_t rank;
  const RankMemory& memory;
  const CoreProgram& code;
  Steps steps;
  FuzzMode fuzz_mode;

  std::byte* slots;
  float* workspaces;
  std::byte* arena;
  uint32_t free_slots;  // one bit each

  std::array<StreamQueues, kMaxStreams> streams;
  std::array<LoadPort, kLoadUnits> ports;
  std::array<Unit, kUnitsPerCore> units;  // numbered as in report.h
};

// The coroutine of each kind of unit, which runs for a whole launch.
Task run_control_unit(Core& core, Unit& unit);
Task run_load_unit(Core& core, Unit& unit, LoadPort& port);
Task run_store_unit(Core& core, Unit& unit, StreamQueues& stream);
Task run_compute_unit(Core& core, Unit& unit, uint32_t stream);

/// Sets `pc` to the memory section of the core's next task of a pool, or to kNoTask.
Task claim_task(Core& core, Unit& unit, uint64_t step, uint32_t pool, bool is_first, uint32_t& pc);

/// Whether `index` is in [0, size). If not, it goes on the unit's record.
bool check_index(Unit& unit, int64_t index, uint32_t size);

/// Maps a row of a request's region to a row of the plane, through its index if it has one. Returns nothing
/// if the index is out of range, and puts that in the unit's record.
inline std::optional<uint32_t> resolve_row(const Core& core, Unit& unit, const Request& request,
                                           uint32_t row) {
  const MemoryFields& fields = request.uop->memory;
  if (fields.index == kNone) return request.origin.row + row;
  const Tensor& table = core.memory.tensors[fields.index];
  const int32_t index =
      table.entry(request.step, fields.index_row + row, 0, index_plane(table.layout, request.origin.plane));
  if (!check_index(unit, index, core.memory.tensors[fields.tensor].layout.rows)) return std::nullopt;
  return index;
}

/// The bytes that a load or a store moves for each row of its place.
inline uint32_t moved_bytes(const MemoryFields& fields) {
  return round_up(fields.cols * bytes_of(fields.place.dtype()), kGranuleBytes);
}

/// `co_await` it for the next request, or for the end of the launch, which leaves the queue empty.
inline auto next_request(Core& core, Unit& unit, const RequestQueue& queue) {
  return unit.until(WaitReason::kNothing, [&] { return !queue.empty() || core.units[kControlUnit].done(); });
}

/// Whether the counter that a load waits for is complete. The unit's record gets what it has seen.
bool is_signalled(const Core& core, Unit& unit, const Request& load);

/// What the index of a load.picked has for a tile.
uint32_t slab_of(const Core& core, const Request& load, const PickedTile& tile);

}  // namespace headrace::cpu
