#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

Task matmul(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
