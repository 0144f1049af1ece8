#pragma once

#include <string>
#include <vector>

#include "compiler/arrange.h"
#include "compiler/prune.h"

namespace headrace::compiler {

/// What the compiler chose and why, with all layers together. `tasks` are bound.
std::string explain(const Arrangement& arrangement, const std::vector<Trial>& trials, const Pruned& pruned,
                    const Program& program);

}  // namespace headrace::compiler
