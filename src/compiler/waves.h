#pragma once

#include "compiler/refine.h"

namespace headrace::compiler {

/// Chooses the matmuls' tile sizes by the rule of "Rammer: Enabling Holistic Deep Learning Compiler
/// Optimizations with rTasks". Each gets the size that is fastest alone. If a wave then has more tasks than
/// there are cores, it gets the sizes with the least total work instead, provided that it ends sooner so.
Plan tiled_by_waves(const Graph& original, const Candidate& candidate);

}  // namespace headrace::compiler
