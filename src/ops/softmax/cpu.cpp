#include "ops/softmax/cpu.h"

#include <algorithm>
#include <cmath>

namespace headrace::cpu {

void softmax(const ComputeFields& fields, Context& context) {
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const Matrix a = context.at(fields.a).from(row, 0), out = context.at(fields.out).from(row, 0);
    float largest = -INFINITY, total = 0;
    for (uint32_t col = 0; col < fields.cols; ++col) largest = std::max(largest, a.get(col));
    for (uint32_t col = 0; col < fields.cols; ++col) total += std::exp(a.get(col) - largest);
    for (uint32_t col = 0; col < fields.cols; ++col) out.set(col, std::exp(a.get(col) - largest) / total);
  }
}

}  // namespace headrace::cpu
