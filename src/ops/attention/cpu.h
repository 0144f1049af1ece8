#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

/// Runs `attention` and `attention_part`.
Task attention(Opcode opcode, const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
