#include "isa/program.h"

#include <algorithm>

#include "headrace/operator.h"
#include "isa/operands.h"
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
  for (uint32_t number = 0; number < program.codes(); ++number) {
    for (const Uop& uop : program.code(number).memory) {
      if (uop.kind() == UopKind::kStore) stored.at(uop.memory.tensor) = true;
    }
  }
  return stored;
}

bool is_wide(const Uop& uop) {
  return gives_tiles(uop.opcode) || uop.opcode == Opcode::kStoreTiles ||
         uop.opcode == Opcode::kLoadMulticast ||
         (uop.opcode == Opcode::kApply && uop.operator_code() >= op::kFirstOpcode) ||
         (uop.opcode >= Opcode::kChoose && uop.opcode <= Opcode::kCombine) ||
         (uop.is_memory() && uop.memory.weave != 0);
}

bool is_wide(const Program& program) {
  const auto has_wide = [](const std::vector<Uop>& section) {
    return std::ranges::any_of(section, [](const Uop& uop) { return is_wide(uop); });
  };
  return program.cluster != 1 || !program.tasks.empty() ||
         std::ranges::any_of(program.tensors,
                             [](const TensorDecl& tensor) { return tensor.layout.overlaid; }) ||
         std::ranges::any_of(program.cores, [&](const CoreProgram& core) {
           return has_wide(core.memory) || std::ranges::any_of(core.compute, has_wide);
         });
}

std::string code_name(const Program& program, uint32_t number) {
  const size_t cores = program.cores.size();
  return number < cores ? fmt::format("core {}", number) : fmt::format("task {}", number - cores);
}

}  // namespace headrace
