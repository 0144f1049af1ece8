#include <algorithm>
#include <cmath>

#include "isa/cpu_handler.h"
#include "ops/softmax/op.h"

namespace headrace::cpu {

void run(const ops::Softmax& uop, Context& context) {
  for (uint32_t row = 0; row < uop.rows; ++row) {
    const Matrix a = context.at(uop.a).from(row, 0), out = context.at(uop.out).from(row, 0);
    float largest = -INFINITY, total = 0;
    for (uint32_t col = 0; col < uop.cols; ++col) largest = std::max(largest, a.get(col));
    for (uint32_t col = 0; col < uop.cols; ++col) total += std::exp(a.get(col) - largest);
    for (uint32_t col = 0; col < uop.cols; ++col) out.set(col, std::exp(a.get(col) - largest) / total);
  }
}

}  // namespace headrace::cpu
