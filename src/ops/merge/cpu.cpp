#include "ops/merge/cpu.h"

#include <algorithm>
#include <cmath>

namespace headrace::cpu {

void merge(const ComputeFields& fields, Context& context) {
  const uint32_t head = fields.depth;
  const Matrix owners = context.at(fields.b);
  const auto is_own = [&](uint32_t part) { return *owners.row<uint32_t>(part) == fields.block; };
  float* const sums = context.workspace();

  for (uint32_t start = 0; start < fields.cols; start += head) {
    const Matrix parts = context.at(fields.a).from(0, start / head * part_cols(head));
    float largest = -INFINITY, total = 0;
    for (uint32_t part = 0; part < fields.rows; ++part) {
      if (is_own(part)) largest = std::max(largest, parts.row<float>(part)[head]);
    }
    std::fill_n(sums, head, 0.0F);
    for (uint32_t part = 0; part < fields.rows; ++part) {
      if (!is_own(part)) continue;
      const float* const values = parts.row<float>(part);
      const float weight = std::exp(values[head] - largest);
      total += weight;
      for (uint32_t col = 0; col < head; ++col) sums[col] += weight * values[col];
    }
    auto* const out = context.at(fields.out).row<uint16_t>(0) + start;
    for (uint32_t col = 0; col < head; ++col) out[col] = to_bf16(sums[col] / total);
  }
}

}  // namespace headrace::cpu
