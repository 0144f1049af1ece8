#pragma once

#include "ops/matvec/cpu_dots.h"

namespace headrace::cpu {

/// No row from widen_for() takes more than this many floats for each column.
constexpr uint32_t kMostWidening = 3;

/// The least stride of the WideRows that widen_for() makes of this many columns.
uint32_t wide_stride(Encoding weights, uint32_t cols);

/// As widen(), in the form that weights of this encoding need.
void widen_for(Encoding weights, const Matrix& from, const WideRows& to);

/// As add_dots(), for a packed tile and an x from widen_for(). x.cols is a multiple of kAtomCols, and the
/// sums up to the end of the last band may change. Lossless weights give the same bits as row-major ones, and
/// quantised ones are not rounded to bf16.
void add_packed_dots(const WideRows& x, const Matrix& weights, uint32_t count, const Matrix& sums,
                     Upcoming upcoming);

}  // namespace headrace::cpu
