#pragma once

#include <vector>

#include "compiler/slots.h"

namespace headrace::compiler {

/// The header: the arena that the tasks use, and slots in all the rest, unless fewer `slots` are asked for.
/// Throws InputError if more are.
Program header_for(const std::vector<Task>& tasks, const Machine& machine, bool prefetches, uint32_t slots);

/// Writes each core's sections.
void encode(std::vector<TaskCode> codes, const std::vector<Section>& memory, const CompileOptions& options,
            Program& program);

}  // namespace headrace::compiler
