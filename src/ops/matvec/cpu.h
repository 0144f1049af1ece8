#pragma once

#include "isa/cpu_handler.h"
#include "ops/matvec/op.h"

namespace headrace::cpu {

/// Where a block's sums are: f32 [rows, block].
inline Matrix sums_of(const ops::Matvec& uop, const Context& context) {
  return {context.at(uop.scratch).data, uop.block * sizeof(float), DType::kF32};
}

/// Takes the tiles of a block of `outputs`, which `follows` another of the same µop or is its first.
Task sum_block(const ops::Matvec& uop, Context& context, uint32_t outputs, bool follows);

}  // namespace headrace::cpu
