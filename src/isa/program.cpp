#include "isa/program.h"

#include "isa/require.h"

namespace headrace {

void link_loops(std::span<Uop> stream) {
  std::vector<int32_t> open;  // `loop` and `continue_if` µops that await their `end`
  for (int32_t pc = 0; pc < std::ssize(stream); ++pc) {
    const Opcode opcode = stream[pc].opcode;
    require(opcode != Opcode::kContinueIf || !open.empty(), "`continue_if` outside a loop");
    if (opcode == Opcode::kLoop || opcode == Opcode::kContinueIf) open.push_back(pc);
    if (opcode != Opcode::kEnd) continue;

    require(!open.empty(), "`end` without a `loop`");
    int32_t from = 0;
    do {
      from = open.back();
      open.pop_back();
      stream[from].control.jump = pc - from;
    } while (stream[from].opcode != Opcode::kLoop);
    stream[pc].control = stream[from].control;
    stream[pc].control.jump = from - pc;
  }
  require(open.empty(), "`loop` without an `end`");
}

std::vector<bool> stored_tensors(const Program& program) {
  std::vector<bool> stored(program.tensors.size());
  for (const CoreProgram& core : program.cores) {
    for (const Uop& uop : core.memory) {
      if (uop.kind() == UopKind::kStore) stored.at(uop.memory.tensor) = true;
    }
  }
  return stored;
}

}  // namespace headrace
