#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

Task matvec(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
