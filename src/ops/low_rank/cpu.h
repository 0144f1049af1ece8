#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

Task shrink(const ComputeFields& fields, Context& context);
Task expand(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
