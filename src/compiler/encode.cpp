#include "compiler/encode.h"

#include <algorithm>
#include <utility>

#include "compiler/roll.h"

namespace headrace::compiler {

void encode(const std::vector<Task>& tasks, std::vector<TaskCode> codes, const Machine& machine,
            Program& program) {
  using TaskList = std::vector<std::vector<Uop>>;
  std::vector<TaskList> memory(machine.cores);
  std::vector<std::vector<TaskList>> compute(machine.cores, std::vector<TaskList>(machine.streams));
  for (size_t i = 0; i < tasks.size(); ++i) {
    const Task& task = tasks[i];
    memory[task.core].push_back(std::move(codes[i].memory));
    compute[task.core][task.stream].push_back(std::move(codes[i].compute));
    const uint32_t arena_end = task.stream * arena_budget(machine) + static_cast<uint32_t>(task.arena_bytes);
    program.arena_bytes = std::max(program.arena_bytes, arena_end);
  }

  program.slots = std::min(kMaxSlots, (machine.local_bytes - program.arena_bytes) / program.slot_bytes);
  program.in_flight_bytes = machine.in_flight_bytes;
  program.streams = machine.streams;
  for (uint32_t core = 0; core < machine.cores; ++core) {
    CoreProgram& code = program.cores.emplace_back();
    code.memory = roll(memory[core]);
    for (const TaskList& stream : compute[core]) code.compute.push_back(roll(stream));
  }
}

}  // namespace headrace::compiler
