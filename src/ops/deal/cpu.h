#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

Task deal(const ComputeFields& fields, Context& context);
void combine(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
