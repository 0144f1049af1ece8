#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

Task attention_rows(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
