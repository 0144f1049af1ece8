// The rules for split cores and for pools. Each function throws InputError, and takes code whose µops are
// valid by themselves.
#pragma once

#include <cstdint>

#include "isa/program.h"

namespace headrace {

/// For a µop of a split program, which runs on this stream or serves it.
void validate_split(const Uop& uop, uint32_t stream);

/// Each section of a core claims each pool in turn.
void validate_claims(const Program& program, const CoreProgram& core);

void validate_task(const Program& program, uint32_t number);

}  // namespace headrace
