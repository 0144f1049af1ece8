#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

Task sample(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
