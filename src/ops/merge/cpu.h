#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

void merge(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
