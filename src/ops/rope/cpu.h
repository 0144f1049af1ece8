#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

void rope(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
