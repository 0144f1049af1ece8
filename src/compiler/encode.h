#pragma once

#include <vector>

#include "compiler/flows.h"
#include "compiler/task.h"

namespace headrace::compiler {

/// Writes each core's streams, and the header: the arena that the tasks use, and slots in all the rest.
void encode(const std::vector<Task>& tasks, std::vector<TaskCode> codes, const Machine& machine,
            Program& program);

}  // namespace headrace::compiler
