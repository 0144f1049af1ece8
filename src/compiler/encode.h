#pragma once

#include <vector>

#include "compiler/slots.h"

namespace headrace::compiler {

/// Returns a program with only its settings: the arena that the tasks use, and `slots` slots, where 0 means
/// as many as fit beside that arena. Throws InputError if they do not fit.
Program header_for(const std::vector<Task>& tasks, const Machine& machine, bool prefetches, uint32_t slots);

/// Writes each core's sections.
void encode(std::vector<TaskCode> codes, const std::vector<Section>& memory, const CompileOptions& options,
            Program& program);

}  // namespace headrace::compiler
