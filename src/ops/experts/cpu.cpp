#include "ops/experts/cpu.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>

#include "ops/experts/rank.h"

namespace headrace::cpu {
namespace {

void find_weights(const ComputeFields& fields, uint32_t top, const float* logits, float* weights) {
  std::array<uint32_t, kRouteMaxExperts> ranks{};
  std::transform(logits, logits + fields.depth, ranks.begin(), ops::rank_of_logit);
  const float largest = logits[std::ranges::max_element(ranks) - ranks.begin()];
  for (uint32_t left = top; left > 0; --left) *std::ranges::max_element(ranks) = 0;

  float total = 0;
  for (uint32_t expert = 0; expert < fields.depth; ++expert) {
    weights[expert] = std::exp(logits[expert] - largest);
    if (ranks[expert] == 0 || fields.streamed == 0) total += weights[expert];
  }
  for (uint32_t expert = 0; expert < fields.depth; ++expert)
    weights[expert] = ranks[expert] == 0 ? weights[expert] / total : 0;
}

}  // namespace

void route(const ComputeFields& fields, Context& context) {
  const Matrix weights{context.at(fields.scratch).data, fields.depth * sizeof(float), DType::kF32};
  const Matrix out = context.at(fields.out);
  const bool lists = out.dtype == DType::kI32;
  std::bitset<kRouteMaxExperts> used;
  for (uint32_t row = 0; row < fields.rows; ++row) {
    find_weights(fields, fields.block, context.at(fields.a).row<float>(row), weights.row<float>(row));
    for (uint32_t expert = 0; expert < fields.depth; ++expert) {
      if (weights.row<float>(row)[expert] != 0) used.set(expert);
    }
    if (!lists) std::fill_n(out.row<float>(row), fields.cols, 0.0F);
  }
  if (lists) std::fill_n(out.row<int32_t>(0), fields.cols, -1);

  for (uint32_t expert = 0, taken = 0; expert < fields.depth && taken < fields.cols; ++expert) {
    if (!used[expert]) continue;
    const uint32_t slot = fields.cols == fields.depth ? expert : taken++;
    if (lists) out.row<uint32_t>(0)[slot] = expert;
    for (uint32_t row = 0; row < fields.rows && !lists; ++row)
      out.row<float>(row)[slot] = weights.row<float>(row)[expert];
  }
}

void choose(const ComputeFields& fields, Context& context) {
  auto* const weights = context.at(fields.scratch).row<float>(0);
  const Matrix out = context.at(fields.out);
  const bool lists = out.dtype == DType::kI32;
  for (uint32_t row = 0; row < fields.rows; ++row) {
    find_weights(fields, fields.cols, context.at(fields.a).row<float>(row), weights);
    std::fill_n(out.row<uint32_t>(row), fields.cols, lists ? UINT32_MAX : 0);
    for (uint32_t expert = 0, taken = 0; expert < fields.depth && taken < fields.cols; ++expert) {
      if (weights[expert] != 0)
        out.row<uint32_t>(row)[taken++] = lists ? expert : bits_as<uint32_t>(weights[expert]);
    }
  }
}

void weigh(const ComputeFields& fields, Context& context) {
  for (uint32_t row = 0; row < fields.rows; ++row) {
    const Matrix a = context.at(fields.a).from(row, 0), out = context.at(fields.out).from(row, 0);
    const float* const weights = context.at(fields.b).row<float>(row);
    for (uint32_t col = 0; col < fields.cols; ++col) {
      const float weight = weights[(fields.block + col) / fields.depth];
      out.set(col, weight == 0 ? 0 : weight * a.get(col));
    }
  }
}

}  // namespace headrace::cpu
