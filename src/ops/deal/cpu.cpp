#include "ops/deal/cpu.h"

#include <algorithm>
#include <span>

#include "ops/deal/table.h"

namespace headrace::cpu {

Task deal(const ComputeFields& fields, Context& context) {
  const ops::DealTable table(fields, context.at(fields.scratch).row<uint32_t>(0));
  std::fill_n(table.bits(), table.words(), 0);
  for (uint32_t done = 0; done < fields.rows; done += kPanelRows) {
    const Matrix tile = co_await context.next_tile(panel(DType::kI32), DType::kI32);
    for (uint32_t token = done; token < std::min(done + kPanelRows, fields.rows); ++token) {
      for (const uint32_t expert : std::span(tile.row<uint32_t>(token - done), deal_top(fields))) {
        if (expert < fields.depth) table.word(token, expert) |= 1U << token % 32;
      }
    }
  }
  table.first_slots()[0] = 0;
  for (uint32_t expert = 0; expert < fields.depth; ++expert)
    table.first_slots()[expert + 1] = table.first_slots()[expert] + table.slots_of(expert);
  const Matrix out = context.at(fields.out);
  for (uint32_t i = 0; i < fields.cols; ++i)
    *(table.is_row() ? out.row<uint32_t>(0) + i : out.row<uint32_t>(i)) = table.entry(fields.block + i);
}

void combine(const ComputeFields& fields, Context& context) {
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const Matrix a = context.at(fields.a).from(row * fields.depth, 0),
                 out = context.at(fields.out).from(row, 0);
    const float* const weights = context.at(fields.b).row<float>(row);
    for (uint32_t col = 0; col < fields.cols; ++col) {
      float sum = 0;
      for (uint32_t i = 0; i < fields.depth; ++i)
        sum += weights[i] == 0 ? 0 : weights[i] * a.from(i, 0).get(col);
      out.set(col, sum);
    }
  }
}

}  // namespace headrace::cpu
