#include <algorithm>

#include "isa/cpu_handler.h"
#include "ops/sum/op.h"

namespace headrace::cpu {

void run(const ops::Sum& uop, Context& context) {
  float* const totals = context.workspace();
  for (uint32_t row = 0; row < uop.rows; ++row) {
    for (uint32_t done = 0; done < uop.cols; done += kWorkspaceFloats) {
      const uint32_t cols = std::min(kWorkspaceFloats, uop.cols - done);
      for (uint32_t i = 0; i < uop.terms; ++i) {
        const Matrix term = context.at(uop.term(i)).from(row, done);
        for (uint32_t col = 0; col < cols; ++col)
          totals[col] = i == 0 ? term.get(col) : totals[col] + term.get(col);
      }
      const Matrix out = context.at(uop.out).from(row, done);
      for (uint32_t col = 0; col < cols; ++col) out.set(col, totals[col]);
    }
  }
}

}  // namespace headrace::cpu
