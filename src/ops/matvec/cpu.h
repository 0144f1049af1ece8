#pragma once

#include "isa/cpu_handler.h"

namespace headrace::cpu {

/// Where a block's sums are: f32 [rows, block].
inline Matrix sums_of(const ComputeFields& fields, const Context& context) {
  return {context.at(fields.scratch).data, fields.block * sizeof(float), DType::kF32};
}

/// Takes the tiles of a block of `outputs`, which `follows` another of the same µop or is its first.
Task sum_block(const ComputeFields& fields, Context& context, uint32_t outputs, bool follows);

Task matvec(const ComputeFields& fields, Context& context);

}  // namespace headrace::cpu
