#pragma once

#include "compiler/refine.h"

namespace headrace::compiler {

/// Throws InputError if the draft has had to pass over something that a schedule asks of a node.
void require_wishes(const Draft& draft, const CompileOptions& options);

}  // namespace headrace::compiler
