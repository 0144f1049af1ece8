#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

/// Runs copy, add, mul or swiglu.
void elementwise(Opcode opcode, const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
