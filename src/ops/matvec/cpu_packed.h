#pragma once

#include "ops/matvec/cpu_dots.h"

namespace headrace::cpu {

/// As add_dots(), for a packed tile. x.cols is a multiple of kAtomCols, and the sums up to the end of the
/// last band may change. Lossless weights give the same bits as row-major ones, and quantised ones are not
/// rounded to bf16.
void add_packed_dots(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                     const std::byte* upcoming);

}  // namespace headrace::cpu
