#include <algorithm>
#include <ranges>

#include "isa/cpu_handler.h"
#include "ops/argmax/op.h"
#include "ops/experts/rank.h"

namespace headrace::cpu {

void run(const ops::Argmax& uop, Context& context) {
  for (uint32_t row = 0; row < uop.rows; ++row) {
    const Matrix a = context.at(uop.a).from(row, 0);
    const auto rank = [&](uint32_t col) { return ops::rank_of_logit(a.get(col)); };
    *context.at(uop.out).row<uint32_t>(row) = std::ranges::max(std::views::iota(0U, uop.cols), {}, rank);
  }
}

}  // namespace headrace::cpu
