#include "runtime/cpu/core.h"

#include <algorithm>
#include <bit>

#include "runtime/cpu/memory.h"

namespace headrace::cpu {

Core::Core(Globals& shared, uint32_t number, std::byte* local, Steps launch, FuzzMode mode)
    : globals(shared),
      rank(shared.program.rank_of(number)),
      memory(shared.ranks[rank]),
      code(shared.program.cores[number]),
      steps(launch),
      fuzz_mode(mode),
      slots(local),
      workspaces(reinterpret_cast<float*>(slots + size_t{shared.program.slots} * shared.program.slot_bytes)),
      arena(reinterpret_cast<std::byte*>(workspaces + size_t{shared.program.streams} * kWorkspaceFloats)),
      free_slots(static_cast<uint32_t>((uint64_t{1} << shared.program.slots) - 1)) {
  // A GPU keeps nothing in shared memory from one launch to the next.
  if (fuzz_mode == FuzzMode::kOn) poison(arena, round_up(globals.program.arena_bytes, kGranuleBytes));

  units[kControlUnit].start(run_control_unit(*this, units[kControlUnit]), fuzz_mode);
  for (uint32_t port = 0; port < kLoadUnits; ++port) {
    Unit& load = units[kFirstLoadUnit + port];
    load.start(run_load_unit(*this, load, ports[port]), fuzz_mode);
  }
  for (uint32_t stream = 0; stream < globals.program.streams; ++stream) {
    Unit& store = units[kFirstStoreUnit + stream];
    Unit& compute = units[kFirstComputeUnit + stream];
    store.start(run_store_unit(*this, store, streams[stream]), fuzz_mode);
    compute.start(run_compute_unit(*this, compute, stream), fuzz_mode);
  }
}

uint64_t Core::local_bytes(const Program& program) {
  return uint64_t{program.slots} * program.slot_bytes + program.streams * sizeof(float) * kWorkspaceFloats +
         round_up(program.arena_bytes, kLineBytes);
}

bool Core::done() const { return std::ranges::all_of(units, &Unit::done); }

Matrix Core::slot_of(const Entry& entry, TileShape shape, DType dtype) const {
  const size_t slot = std::countr_zero(entry.slot_bit);
  return {slots + slot * globals.program.slot_bytes, size_t{shape.cols} * bytes_of(dtype), dtype};
}

void Core::reclaim(StreamQueues& stream) {
  for (; stream.released < stream.consumed && !stream.entry(stream.released).is_result; ++stream.released)
    free_slots |= stream.entry(stream.released).slot_bit;
}

bool check_index(Unit& unit, int64_t index, uint32_t size) {
  unit.record.seen = static_cast<int32_t>(index);
  unit.record.wanted = static_cast<int32_t>(size);
  return index >= 0 && index < size;
}

bool is_signalled(const Core& core, Unit& unit, const Request& load) {
  const uint16_t dependency = load.uop->memory.wait;
  const uint64_t signals = core.globals.program.dependencies[dependency].signals;
  const uint64_t count = core.memory.counters[dependency][load.origin.plane];
  unit.record.seen = static_cast<int32_t>(count - load.step * signals);
  unit.record.wanted = static_cast<int32_t>(signals);
  return count >= (load.step + 1) * signals;
}

uint32_t slab_of(const Core& core, const Request& load, const PickedTile& tile) {
  const MemoryFields& fields = load.uop->memory;
  const Tensor& table = core.memory.tensors[fields.index];
  return table.entry(load.step, fields.index_row, tile.entry(), index_plane(table.layout, load.origin.plane));
}

}  // namespace headrace::cpu
