#include <algorithm>
#include <cmath>

#include "isa/cpu_handler.h"
#include "ops/merge/op.h"

namespace headrace::cpu {

void run(const ops::Merge& uop, Context& context) {
  const uint32_t head = uop.head;
  const Matrix owners = context.at(uop.owners);
  const auto is_own = [&](uint32_t part) { return *owners.row<uint32_t>(part) == uop.row; };
  float* const sums = context.workspace();

  for (uint32_t start = 0; start < uop.cols; start += head) {
    const Matrix parts = context.at(uop.parts).from(0, start / head * ops::part_cols(head));
    float largest = -INFINITY, total = 0;
    for (uint32_t part = 0; part < uop.rows; ++part) {
      if (is_own(part)) largest = std::max(largest, parts.row<float>(part)[head]);
    }
    std::fill_n(sums, head, 0.0F);
    for (uint32_t part = 0; part < uop.rows; ++part) {
      if (!is_own(part)) continue;
      const float* const values = parts.row<float>(part);
      const float weight = std::exp(values[head] - largest);
      total += weight;
      for (uint32_t col = 0; col < head; ++col) sums[col] += weight * values[col];
    }
    auto* const out = context.at(uop.out).row<uint16_t>(0) + start;
    for (uint32_t col = 0; col < head; ++col) out[col] = to_bf16(sums[col] / total);
  }
}

}  // namespace headrace::cpu
