// Each handler, on each Highway target that this processor runs, against scalar code in double precision.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cpu/lone_context.h"
#include "cpu/targets.h"
#include "isa/address.h"
#include "ops/attention/op.h"
#include "ops/elementwise/op.h"
#include "ops/matvec/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"
#include "ops/sample/op.h"
#include "ops/sample/rule.h"

namespace headrace::cpu {
namespace {

using enum DType;
using Variant = ops::Elementwise::Variant;

class Handlers : public OnEachTarget {
 protected:
  Values random(uint32_t rows, uint32_t cols, float bound = 2) {
    return random_values(rows, cols, random_, bound);
  }

 private:
  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(, Handlers, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_name);

/// One rounding to the result's type, and eight float32 roundings of terms as large as `magnitude`.
double tolerance(DType dtype, double exact, double magnitude) {
  return (dtype == kBf16 ? 0x1p-8 * std::abs(exact) : 0) + 0x1p-21 * magnitude + 1e-30;
}

TEST_P(Handlers, ElementwiseMatchesForEveryTailAndType) {
  for (uint32_t cols = 1; cols <= 40; ++cols) {
    for (const Variant variant : {Variant::kCopy, Variant::kAdd, Variant::kMul, Variant::kSwiglu}) {
      const auto type = [&](uint32_t bit) { return (cols >> bit & 1) != 0 ? kBf16 : kF32; };
      const Values a = random(2, cols, cols % 3 == 0 ? 300 : 4), b = random(2, cols);
      LoneContext context;
      const Place out = context.place(type(0), 2, cols);
      run(ops::Elementwise{.out = out,
                           .a = context.put(type(1), a),
                           .b = context.put(type(2), b),
                           .rows = 2,
                           .cols = cols,
                           .variant = variant},
          context);
      for (uint32_t i = 0; i < 2 * cols; ++i) {
        double exact = a.data[i];
        if (variant == Variant::kSwiglu) exact /= 1 + std::exp(-exact);
        if (variant != Variant::kCopy)
          exact = variant == Variant::kAdd ? exact + b.data[i] : exact * b.data[i];
        ASSERT_NEAR(context.get(out, i / cols, i % cols), exact, tolerance(type(0), exact, std::abs(exact)))
            << ops::Elementwise::kMnemonics[variant].name << " of " << cols << " columns";
      }
      EXPECT_TRUE(std::isnan(context.get(out, 0, round_up(cols, kGranuleBytes / bytes_of(type(0))))));
    }
  }
}

TEST_P(Handlers, EachActivationMatchesTheScalarOne) {
  using enum ops::Activation;
  Values gates = random(1, 203, 9), ups = random(1, 203, 9);
  gates(0, 0) = ups(0, 1) = NAN;
  gates(0, 2) = 300;
  gates(0, 3) = -300;
  for (const ops::Activation activation : {kSilu, kGeluTanh, kClampedSilu, kSigmoid}) {
    LoneContext context;
    ops::Elementwise uop{.out = context.place(kF32, 1, gates.cols),
                         .a = context.put(kF32, gates),
                         .b = context.put(kF32, ups),
                         .rows = 1,
                         .cols = gates.cols,
                         .variant = Variant::kSwiglu};
    uop.activation = activation;
    run(uop, context);
    EXPECT_TRUE(std::isnan(context.get(uop.out, 0, 0)) && std::isnan(context.get(uop.out, 0, 1)));
    for (uint32_t i = 2; i < gates.cols; ++i) {
      const double exact = activate(activation, gates(0, i), ups(0, i));
      // The error of an exponential is its argument's, which in a GELU grows with the cube of the gate.
      const double growth = 1 + (activation == kGeluTanh ? std::abs(std::pow(gates(0, i), 3)) / 14 : 0);
      ASSERT_NEAR(context.get(uop.out, 0, i), exact, tolerance(kF32, exact, growth * std::abs(exact))) << i;
    }
  }
}

TEST_P(Handlers, NarrowingRoundsAsTheScalarRuleDoes) {
  Values values{1, 0};
  for (const uint32_t high :
       {0x0000U, 0x3F80U, 0x3F81U, 0x7F7FU, 0x7F80U, 0x7FFFU, 0xBF81U, 0xFF80U, 0xFFFFU}) {
    for (const uint32_t low : {0U, 1U, 0x7FFFU, 0x8000U, 0x8001U, 0xFFFFU}) {
      values.data.push_back(bits_as<float>(high << 16 | low));
    }
  }
  values.cols = values.data.size();
  LoneContext context;
  const Place out = context.place(kBf16, 1, values.cols);
  run(ops::Elementwise{.out = out, .a = context.put(kF32, values), .rows = 1, .cols = values.cols}, context);
  for (uint32_t i = 0; i < values.cols; ++i) {
    EXPECT_EQ(context.at(out).row<uint16_t>(0)[i], to_bf16(values(0, i)));
  }
}

TEST_P(Handlers, RmsNormMatches) {
  for (const auto& [cols, group] : {std::pair{1U, 1U}, {37, 37}, {48, 8}, {120, 24}, {576, 576}}) {
    const Values x = random(2, cols), weight = random(1, group);
    LoneContext context;
    const Place out = context.place(kF32, 2, cols);
    run(ops::RmsNorm{.out = out,
                     .x = context.put(kBf16, x),
                     .weight = context.put(kF32, weight),
                     .rows = 2,
                     .cols = cols,
                     .group = group,
                     .eps = 0.25F},
        context);
    for (uint32_t i = 0; i < 2 * cols; ++i) {
      const float* first = &x.data[i - i % group];
      const double mean = std::inner_product(first, first + group, first, 0.0) / group;
      const double exact = x.data[i] / std::sqrt(mean + 0.25) * weight.data[i % group];
      ASSERT_NEAR(context.get(out, i / cols, i % cols), exact, tolerance(kF32, exact, std::abs(exact)));
    }
  }
}

TEST_P(Handlers, RopeMatchesInPlaceAndFarIntoTheContext) {
  constexpr int32_t kPositions[] = {0, 5, 1'000'003};
  // Whole heads in halves; then adjacent pairs inside a head, up to its end, and across several.
  const std::vector<std::array<uint32_t, 4>> cases{{0, 16, 0, 48},  {0, 48, 0, 144},  {0, 128, 0, 384},
                                                   {1, 16, 0, 8},   {1, 16, 8, 40},   {1, 48, 40, 16},
                                                   {1, 64, 24, 40}, {1, 128, 0, 256}, {1, 128, 120, 280}};
  for (const auto& [adjacent, head, phase, cols] : cases) {
    const Values x = random(3, cols), frequencies = random(1, head / 2, 1);
    const DType dtype = head == 64 ? kBf16 : kF32;
    LoneContext context;
    const Place out = context.put(dtype, x), positions = context.place(kI32, 3, 1);
    for (uint32_t row = 0; row < 3; ++row) *context.at(positions).row<int32_t>(row) = kPositions[row];
    run(ops::Rope{.out = out,
                  .x = out,
                  .positions = positions,
                  .frequencies = context.put(kF32, frequencies),
                  .rows = 3,
                  .cols = cols,
                  .head = head,
                  .phase = static_cast<uint16_t>(phase),
                  .adjacent = adjacent != 0},
        context);
    for (uint32_t row = 0; row < 3; ++row) {
      for (uint32_t col = 0; col < cols; ++col) {
        const uint32_t pair = adjacent != 0 ? (phase + col) % head / 2 : col % (head / 2);
        const uint32_t apart = adjacent != 0 ? 1 : head / 2;
        const double angle = static_cast<float>(kPositions[row]) * frequencies(0, pair);
        const double partner = col / apart % 2 == 0 ? -x(row, col + apart) : x(row, col - apart);
        const double exact = x(row, col) * std::cos(angle) + partner * std::sin(angle);
        ASSERT_NEAR(context.get(out, row, col), exact, tolerance(dtype, exact, 2))
            << "head " << head << ", phase " << phase << ", column " << col;
      }
    }
  }
}

Values run_matvec(const Values& x, const Values& weights, uint32_t block, bool streamed) {
  LoneContext context;
  const ops::Matvec fields = stage_matvec(context, x, weights, block, streamed);
  EXPECT_TRUE(context.run(run(fields, context)));
  Values out{x.rows, weights.rows};
  for (uint32_t i = 0; i < out.data.size(); ++i) {
    out.data[i] = context.get(fields.out, i / out.cols, i % out.cols);
  }
  return out;
}

TEST_P(Handlers, MatvecMatchesAndGivesARowTheSameBitsInAnyBatch) {
  for (const uint32_t k : {1, 31, 64, 577, 1024, 2100}) {
    const Values weights = random(37, k);
    const Values all_x = random(ops::kMatvecMaxRows, k);
    const Values all = run_matvec(all_x, weights, 16, false);
    for (uint32_t i = 0; i < all.data.size(); ++i) {
      double exact = 0, magnitude = 0;
      for (uint32_t j = 0; j < k; ++j) {
        const double term = all_x(i / all.cols, j) * weights(i % all.cols, j);
        exact += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(all.data[i], exact, tolerance(kF32, exact, magnitude)) << "k = " << k;
    }
    for (const uint32_t rows : {1, 2, 3, 5, 8, 11}) {
      const Values x{rows, k, {all_x.data.begin(), all_x.data.begin() + rows * k}};
      const Values some = run_matvec(x, weights, 8 * rows, rows % 3 == 2);
      EXPECT_TRUE(std::equal(some.data.begin(), some.data.end(), all.data.begin()))
          << rows << " rows, k = " << k;
    }
  }
}

struct AttentionCase {
  uint32_t heads, head, fresh;
  int32_t first, last;
};

/// Each row of `seen` is a key and then its value.
std::vector<double> exact_attention(const float* query, const std::vector<const float*>& seen,
                                    uint32_t head) {
  std::vector<double> out(head);
  double total = 0;
  for (const float* row : seen) {
    const double weight = std::exp(std::inner_product(query, query + head, row, 0.0) * 0.125);
    total += weight;
    for (uint32_t col = 0; col < head; ++col) out[col] += weight * row[head + col];
  }
  for (double& value : out) value /= total;
  return out;
}

TEST_P(Handlers, AttentionMatchesWithNanInTheMaskedRows) {
  constexpr AttentionCase kCases[] = {{1, 64, 1, 0, 0},    {2, 64, 3, -5, 1},   {3, 64, 1, 0, 64},
                                      {4, 128, 16, 3, 97}, {7, 64, 2, 70, 200}, {8, 128, 1, 33, 34}};
  for (const auto& [heads, head, fresh, first, last] : kCases) {
    Values cache = random(256, 2 * head);
    const Values q = random(1, heads * head), recent = random(fresh, 2 * head);
    std::vector<const float*> seen;
    for (int32_t row = 0; row < 256; ++row) {
      if (row >= first && row < last) {
        seen.push_back(&cache(row, 0));
      } else {
        std::fill_n(&cache(row, 0), cache.cols, NAN);
      }
    }
    for (uint32_t row = 0; row < fresh; ++row) seen.push_back(&recent.data[row * recent.cols]);

    LoneContext context;
    context.registers = {0, first, last};
    const TileShape tile = ops::attention_tile(head);
    const PageRange pages = pages_of(first, last, tile.rows);
    for (uint32_t i = 0; i < pages.count; ++i) {
      context.queue_tile(kBf16, cache, (pages.first + i) * tile.rows, 0, tile);
    }
    const Place keys = context.put(kBf16, recent);
    const ops::Attention fields{.out = context.place(kBf16, 1, q.cols),
                                .q = context.put(kBf16, q),
                                .k = keys,
                                .v = keys.from(0, head),
                                .cols = q.cols,
                                .scale = 0.125F,
                                .head = static_cast<uint16_t>(head),
                                .fresh = static_cast<uint8_t>(fresh),
                                .first = 1,
                                .last = 2};
    ASSERT_TRUE(context.run(run(fields, context)));

    for (uint32_t start = 0; start < q.cols; start += head) {
      const std::vector<double> exact = exact_attention(&q.data[start], seen, head);
      for (uint32_t col = 0; col < head; ++col) {
        ASSERT_NEAR(context.get(fields.out, 0, start + col), exact[col], tolerance(kBf16, exact[col], 2));
      }
    }
  }
}

TEST_P(Handlers, AttentionPassesOnANanInAKeyThatItSees) {
  Values keys = random(3, 64);
  keys(1, 7) = NAN;
  LoneContext context;
  const ops::Attention fields{.out = context.place(kBf16, 1, 64),
                              .q = context.put(kBf16, random(1, 64)),
                              .k = context.put(kBf16, keys),
                              .v = context.put(kBf16, random(3, 64)),
                              .cols = 64,
                              .scale = 1,
                              .head = 64,
                              .fresh = 3};
  *context.at(fields.out).row<uint16_t>(0) = 0;
  ASSERT_TRUE(context.run(run(fields, context)));
  EXPECT_TRUE(std::isnan(context.get(fields.out, 0, 0)));
}

int32_t run_sample(const Values& logits, const ops::SampleSettings& settings, int32_t position) {
  LoneContext context;
  const ops::Sample fields = stage_sample(context, logits, settings, position);
  EXPECT_TRUE(context.run(run(fields, context)));
  return *context.at(fields.out).row<int32_t>(0);
}

TEST_P(Handlers, GreedySamplingTakesTheLowestOfTheLargest) {
  for (const uint32_t cols : {1, 15, 4096, 9001}) {
    const Values logits = random(1, cols);  // bf16 has few enough values to give ties
    EXPECT_EQ(run_sample(logits, {}, 0), std::ranges::max_element(logits.data) - logits.data.begin());
  }
}

TEST_P(Handlers, SamplingGivesNoTokenIfAnyLogitIsNotFinite) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const uint32_t col : {0, 17, 4096, 4098}) {
      Values logits = random(1, 4099);
      logits(0, col) = bad;
      EXPECT_EQ(run_sample(logits, {}, 0), ops::kNoToken);
      EXPECT_EQ(run_sample(logits, ops::sample_settings(1, 5, 0.9F, 1), 0), ops::kNoToken);
    }
  }
}

/// The rule by sorting, for logits whose different values never share a depth.
int32_t exact_draw(const Values& logits, const ops::SampleSettings& settings, int32_t position) {
  std::vector<float> kept = logits.data;
  std::ranges::sort(kept, std::greater());
  if (settings.has_top_k()) {
    std::erase_if(kept, [least = kept[settings.top_k - 1]](float v) { return v < least; });
  }
  const auto add_mass = [&](double sum, float logit) { return sum + std::exp(logit / settings.temperature); };
  const double goal = std::accumulate(kept.begin(), kept.end(), 0.0, add_mass) * settings.top_p;
  size_t last = 0;
  for (double sum = add_mass(0, kept[0]); sum < goal && last + 1 < kept.size();) {
    sum = add_mass(sum, kept[++last]);
  }

  std::vector<float> scores(logits.cols, -INFINITY);
  for (uint32_t token = 0; token < logits.cols; ++token) {
    if (logits(0, token) < kept[last]) continue;
    scores[token] = logits(0, token) / settings.temperature +
                    ops::gumbel_noise(ops::noise_key(settings.seed, position), token);
  }
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

TEST_P(Handlers, SamplingFollowsTheRuleUnderEachFilter) {
  Values logits = random(1, 5000, 4);
  for (float& logit : logits.data) logit = logit * std::abs(logit) / 4;
  for (const auto& [top_k, top_p] : {std::pair{0U, 1.0F}, {40, 1}, {0, 0.3F}, {600, 0.5F}}) {
    const ops::SampleSettings settings = ops::sample_settings(0.5F, top_k, top_p, 7);
    for (int32_t position = 0; position < 20; ++position) {
      EXPECT_EQ(run_sample(logits, settings, position), exact_draw(logits, settings, position));
    }
  }
}

}  // namespace
}  // namespace headrace::cpu
