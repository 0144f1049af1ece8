#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

void route(const ComputeFields& fields, Context& context);
void choose(const ComputeFields& fields, Context& context);
void weigh(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
