#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

void softmax(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
