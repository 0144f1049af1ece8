#pragma once

#include <span>
#include <vector>

#include "isa/uop.h"

namespace headrace::compiler {

/// Concatenates the µops of a stream's tasks, as loops where a run of tasks repeats with nothing but its
/// planes advancing. That finds a model's layers, and makes the code small enough to stay on the core.
/// Unrolling the result gives the input back. The loops count in r1, which operators leave alone.
std::vector<Uop> roll(std::span<const std::vector<Uop>> tasks);

}  // namespace headrace::compiler
