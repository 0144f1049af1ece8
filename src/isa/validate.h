#pragma once

#include "isa/program.h"

namespace headrace {

/// Throws InputError unless each declaration and each µop is well formed by itself: ids, registers,
/// types, places and shapes are within their limits. With the bounds checks that the runtimes make on
/// registers and indices, a valid program cannot touch memory that is not its own. It can still stall,
/// race or compute nonsense.
void validate(const Program& program);

}  // namespace headrace
