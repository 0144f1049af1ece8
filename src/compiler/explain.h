#pragma once

#include <string>
#include <vector>

#include "compiler/prune.h"
#include "compiler/refine.h"

namespace headrace::compiler {

/// What the compiler chose and why, with all layers together. `tasks` are bound.
std::string explain(const Draft& draft, const std::vector<Trial>& trials, const std::vector<Task>& tasks,
                    const Pruned& pruned, const Program& program);

}  // namespace headrace::compiler
