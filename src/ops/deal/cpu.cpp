#include <algorithm>
#include <span>

#include "isa/cpu_handler.h"
#include "ops/deal/op.h"
#include "ops/deal/table.h"

namespace headrace::cpu {

Task run(const ops::Deal& uop, Context& context) {
  const ops::DealTable table(uop, context.at(uop.scratch).row<uint32_t>(0));
  std::fill_n(table.bits(), table.words(), 0);
  for (uint32_t done = 0; done < uop.tokens; done += kPanelRows) {
    const Matrix tile = co_await context.next_tile(panel(DType::kI32), DType::kI32);
    for (uint32_t token = done; token < std::min(done + kPanelRows, uop.tokens); ++token) {
      for (const uint32_t expert : std::span(tile.row<uint32_t>(token - done), uop.top)) {
        if (expert < uop.experts) table.word(token, expert) |= 1U << token % 32;
      }
    }
  }
  table.first_slots()[0] = 0;
  for (uint32_t expert = 0; expert < uop.experts; ++expert)
    table.first_slots()[expert + 1] = table.first_slots()[expert] + table.slots_of(expert);
  const Matrix out = context.at(uop.out);
  for (uint32_t i = 0; i < uop.count; ++i)
    *(table.is_row() ? out.row<uint32_t>(0) + i : out.row<uint32_t>(i)) = table.entry(uop.first + i);
}

void run(const ops::Combine& uop, Context& context) {
  for (uint32_t row = 0; row < uop.rows; ++row) {
    const Matrix a = context.at(uop.a).from(row * uop.top, 0), out = context.at(uop.out).from(row, 0);
    const float* const weights = context.at(uop.weights).row<float>(row);
    for (uint32_t col = 0; col < uop.cols; ++col) {
      float sum = 0;
      for (uint32_t i = 0; i < uop.top; ++i) sum += weights[i] == 0 ? 0 : weights[i] * a.from(i, 0).get(col);
      out.set(col, sum);
    }
  }
}

}  // namespace headrace::cpu
