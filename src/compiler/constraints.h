#pragma once

#include "compiler/refine.h"

namespace headrace::compiler {

/// Throws InputError if the candidate does not do something that a schedule asks of a node.
void require_constraints(const Candidate& candidate, const CompileOptions& options);

}  // namespace headrace::compiler
