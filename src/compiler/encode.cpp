#include <algorithm>
#include <utility>

#include "compiler/passes.h"
#include "compiler/roll.h"
#include "isa/require.h"

namespace headrace::compiler {

Program header_for(const std::vector<Task>& tasks, const Machine& machine, bool prefetches, uint32_t slots) {
  uint64_t arena_bytes = 0;
  for (const Task& task : tasks)
    arena_bytes = std::max(arena_bytes, arena_offset(machine, task.stream) + task.arena_bytes);
  const uint32_t room = slots_beside(arena_bytes, machine);
  require(slots <= room,
          "{} slots do not fit: a core has {} bytes, and beside an arena of {} that is room for {}", slots,
          machine.local_bytes, arena_bytes, room);
  return {.slots = slots != 0 ? slots : room,
          .arena_bytes = static_cast<uint32_t>(arena_bytes),
          .in_flight_bytes = machine.in_flight_bytes,
          .prefetch_bytes = prefetches ? machine.prefetch_bytes : 0,
          .streams = streams_of(machine)};
}

void share_slots(const Machine& machine, bool has_skinny, Program& program) {
  const uint32_t held =
      has_skinny ? kSkinnyTiles : 2;  // by a handler; one more is given up to the ring's end
  if (program.streams != 1 || is_wide(program) || program.slots <= held) return;
  program.ring_bytes = ring_beside(program.arena_bytes, machine);
  program.slots = program.ring_bytes / program.slot_bytes - 1;
}

void encode(std::vector<TaskCode> codes, const std::vector<Section>& memory, const CompileOptions& options,
            Program& program) {
  std::vector<std::vector<Section>> compute(memory.size(), std::vector<Section>(program.streams));
  for (TaskCode& code : codes) compute[code.core][code.stream].push_back(std::move(code.compute));

  for (size_t core = 0; core < memory.size(); ++core) {
    options.poll_interrupt();
    CoreProgram& code = program.cores.emplace_back();
    code.memory = roll(memory[core]);
    for (const Section& stream : compute[core]) code.compute.push_back(roll(stream));
  }
}

}  // namespace headrace::compiler
