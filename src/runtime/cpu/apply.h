// The CPU's side of registered operators.
#pragma once

#include "isa/cpu_handler.h"
#include "isa/operator.h"

namespace headrace::cpu {

inline op::CpuView view_of(const Matrix& matrix) {
  return {matrix.data, matrix.pitch, matrix.dtype == DType::kBf16};
}

/// The handler of `apply`, which calls those of the µop's operator.
Task apply(const Uop& uop, Context& context);

}  // namespace headrace::cpu
