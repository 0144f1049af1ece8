#pragma once

#include "compiler/refine.h"

namespace headrace::compiler {

/// Chooses the products' tiles by the rule of "Rammer: Enabling Holistic Deep Learning Compiler Optimizations
/// with rTasks". Each gets the tiles with which it would be fastest alone, unless the tasks of its wave then
/// outnumber the cores. Such a wave gets the tiles that take the least time in all, if it ends sooner with
/// them.
Plan tiled_by_waves(const Graph& original, const Draft& draft);

}  // namespace headrace::compiler
