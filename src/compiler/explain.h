#pragma once

#include <string>
#include <vector>

#include "compiler/arrange.h"
#include "compiler/prune.h"

namespace headrace::compiler {

/// The text of `--explain`: what the compiler chose and why, summed over the layers. The tasks must be bound.
std::string explain(const Arrangement& arrangement, const std::vector<Trial>& trials, const Pruned& pruned,
                    const Program& program);

}  // namespace headrace::compiler
