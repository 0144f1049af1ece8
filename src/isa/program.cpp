#include "isa/program.h"

#include "isa/registry.h"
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
  program.for_each_uop([&](const Uop& uop) {
    if (uop.kind() == UopKind::kStore) stored.at(uop.memory.tensor) = true;
  });
  return stored;
}

Demands demands_of(const Program& program) {
  Demands demands{.slot_ring = program.cluster != 1, .pools = !program.tasks.empty()};
  for (const TensorDecl& tensor : program.tensors) demands.many_rows |= tensor.layout.overlaid;
  program.for_each_uop([&](const Uop& uop) {
    const OpcodeInfo* const info = find_opcode(uop.opcode);  // the program may not be valid
    demands.many_rows |= info != nullptr && info->is_wide;
    demands.slot_ring |= uop.opcode == Opcode::kStoreTiles || (uop.is_memory() && uop.memory.weave != 0);
  });
  return demands;
}

bool is_wide(const Program& program) {
  const auto [slot_ring, pools, many_rows] = demands_of(program);
  return slot_ring || pools || many_rows;
}

std::string code_name(const Program& program, uint32_t number) {
  const size_t cores = program.cores.size();
  return number < cores ? fmt::format("core {}", number) : fmt::format("task {}", number - cores);
}

}  // namespace headrace
