#pragma once

#include "isa/cpu_handler.h"
#include "ops/matvec/op.h"

namespace headrace::cpu {

/// Where a block's sums are: f32 [rows, block].
inline Matrix sums_of(const ops::Matvec& uop, const Context& context) {
  return {context.at(uop.scratch).data, uop.block * sizeof(float), DType::kF32};
}

/// Takes the tiles of the block of `outputs` that starts at the µop's column `first`.
Task sum_block(const ops::Matvec& uop, Context& context, uint32_t first, uint32_t outputs);

}  // namespace headrace::cpu
