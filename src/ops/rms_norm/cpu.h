#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

void rms_norm(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
