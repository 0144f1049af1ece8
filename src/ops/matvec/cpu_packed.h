#pragma once

#include "ops/matvec/cpu_dots.h"

namespace headrace::cpu {

/// As add_dots(), for a packed tile. Lossless weights give the same bits as row-major ones.
void add_packed_dots(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                     const std::byte* upcoming);

}  // namespace headrace::cpu
