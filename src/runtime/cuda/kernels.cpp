#include "runtime/cuda/kernels.h"

#include <map>

#include "isa/operator.h"
#include "isa/require.h"
#include "runtime/cuda/launch.h"

namespace headrace::gpu {
namespace {

/// By opcode.
std::map<uint8_t, const OperatorInfo*> outside_operators(const Program& program) {
  std::map<uint8_t, const OperatorInfo*> operators;
  const auto add = [&](const std::vector<Uop>& section) {
    for (const Uop& uop : section) {
      if (uop.has_operator() && !operator_of(uop).is_built_in())
        operators[uop.operator_code()] = &operator_of(uop);
    }
  };
  for (uint32_t number = 0; number < program.codes(); ++number) {
    add(program.code(number).memory);
    for (const std::vector<Uop>& section : program.code(number).compute) add(section);
  }
  return operators;
}

}  // namespace

const void* kernel_for(const Program& program, bool traced) {
  const auto operators = outside_operators(program);
  if (operators.empty()) {
    if (!is_wide(program)) return interpreter_kernel(program.streams, traced);
    return traced ? traced_wide_kernel(program.streams) : wide_kernel(program.streams);
  }

  const OperatorInfo& first = *operators.begin()->second;
  const OperatorLibrary& library = library_of(first);
  for (const auto& [opcode, info] : operators) {
    require(!info->is_store(), "`{}` is a store operator, and those run only on the CPU", info->name);
    require(&library_of(*info) == &library,
            "`{}` is of {} and `{}` of {}, but a GPU runs the operators of one library in a program",
            first.name, library.name, info->name, library_of(*info).name);
    require(library.kernel != nullptr, "`{}` is of {}, which was built for the CPU only", info->name,
            library.name);
    require(library.has_gpu_handler(opcode), "`{}` of {} has no handler for the GPU", info->name,
            library.name);
  }
  require(program.streams == 1, "`{}` of {} runs on a GPU only in programs of one stream", first.name,
          library.name);
  return library.kernel(traced);
}

}  // namespace headrace::gpu
