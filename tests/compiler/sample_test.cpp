#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "compiler/case.h"
#include "ops/sample/op.h"
#include "ops/sample/rule.h"
#include "support/devices.h"

namespace headrace {
namespace {

using ops::sample_settings;
using ops::SampleSettings;

/// Adds a draw for each row of the logits, whose position is its number.
void add_draws(Case& c, Value logits, const std::vector<SampleSettings>& settings) {
  const uint32_t rows = c.graph[logits].shape.rows;
  std::vector<int32_t> words, positions(rows);
  std::iota(positions.begin(), positions.end(), 0);
  for (uint32_t row = 0; row < rows; ++row) {
    const auto own = bits_as<std::array<int32_t, ops::kSampleSettingsWords>>(settings[row % settings.size()]);
    words.insert(words.end(), own.begin(), own.end());
  }
  c.graph.output("tokens",
                 ops::sample(c.graph, logits, c.integers(rows, words), c.integers(rows, positions)));
}

std::vector<int32_t> tokens_of(const HostTensors& tensors) {
  std::vector<int32_t> tokens;
  for (const float bits : tensors.at("tokens")) tokens.push_back(bits_as<int32_t>(bits));
  return tokens;
}

const std::vector<SampleSettings> kEveryKind{sample_settings(0, 0, 1, 1),
                                             sample_settings(0.8F, 0, 1, 2),
                                             sample_settings(1, 40, 1, 3),
                                             sample_settings(1.5F, 0, 0.9F, 4),
                                             sample_settings(0.7F, 20, 0.8F, 5),
                                             sample_settings(0.01F, 50, 0.99F, 6),
                                             sample_settings(2, 1 << 20, 1, 7),
                                             sample_settings(1, 0, 0, 8),
                                             sample_settings(1.5F, 0, 1, 9, 0.3F),
                                             sample_settings(2, 60, 0.95F, 10, 0.4F),
                                             sample_settings(2, 900, 0.9F, 11, 0.1F),
                                             sample_settings(1, 0, 1, 12, 1)};

class Sampling : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Sampling);

TEST_P(Sampling, DrawsWhatTheReferenceDraws) {
  for (const uint32_t tokens : {1U, 5U, 1003U, 4096U, 20001U}) {
    for (const uint32_t streams : {1U, 2U}) {
      Case c(tokens);
      add_draws(c, c.random(DType::kF32, 16, tokens, 3), kEveryKind);
      Machine machine = device().machine();
      machine.streams = streams;
      c.expect_match(device(), machine, 0);
    }
  }
}

TEST_P(Sampling, TopKHoldsForTiesAndForLikelyTokensThatLieTogether) {
  std::vector<SampleSettings> settings;
  for (const uint32_t k : {2, 50, 128, 129}) {
    for (const float p : {1.0F, 0.7F}) settings.push_back(sample_settings(4, k, p, k));
  }
  const std::vector<std::function<float(uint32_t, float)>> shapes{
      [](uint32_t, float logit) { return std::round(logit); }, [](uint32_t, float) { return 1.0F; },
      [](uint32_t token, float) { return 1e-3F * static_cast<float>(token); },
      [](uint32_t token, float logit) { return token % 1024 < 100 ? logit + 9 : logit; },
      [](uint32_t token, float logit) { return token % 3000 == 7 ? logit : -1e4F; }};
  for (size_t number = 0; number < 2 * shapes.size(); ++number) {
    constexpr uint32_t kTokens = 13001;
    Case c(number);
    const Value logits = c.random(DType::kF32, 32, kTokens);
    uint32_t seen = 0;
    for (float& logit : c.data(logits)) logit = shapes[number / 2](seen++ % kTokens, logit);
    add_draws(c, logits, settings);
    Machine machine = device().machine();
    machine.streams = 1 + number % 2;
    c.expect_match(device(), machine, 0);
  }
}

TEST_P(Sampling, TiesGoToTheLowestIdAndPaddingNeverWins) {
  Case c;
  const Value logits = c.random(DType::kF32, 1, 9001);
  std::ranges::fill(c.data(logits), -5);
  for (const size_t token : {8999, 4100, 4101, 5000}) c.data(logits)[token] = -1;
  add_draws(c, logits, {SampleSettings{}});
  EXPECT_EQ(tokens_of(c.run(device(), device().machine())), std::vector{4100});
}

TEST_P(Sampling, ALogitThatIsNotFiniteGivesNoToken) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Case c;
    const Value logits = c.random(DType::kF32, 8, 5000);
    for (size_t row = 0; row < 8; ++row) c.data(logits)[row * 5000 + row * 714] = bad;
    add_draws(c, logits, kEveryKind);
    EXPECT_EQ(tokens_of(c.run(device(), device().machine())), std::vector(8, ops::kNoToken));
  }
}

TEST_P(Sampling, WithNoPassesItGivesTheGivenTokenWhateverTheLogits) {
  Case c;
  const Value logits = c.random(DType::kF32, 3, 5000);
  std::fill_n(c.data(logits).begin(), 2 * 5000, NAN);
  c.data(logits).back() = 100;
  add_draws(c, logits, {ops::no_draw(), ops::no_draw(77), SampleSettings{}});
  EXPECT_EQ(tokens_of(c.run(device(), device().machine())), (std::vector{0, 77, 4999}));
}

TEST_P(Sampling, TopPHoldsWhereTheWeightsOfABinOverflowAWord) {
  Case c;
  add_draws(c, c.random(DType::kF32, 16, 30000, 0.05F),
            {sample_settings(1, 0, 0.01F, 1), sample_settings(1, 0, 0.3F, 2)});
  c.expect_match(device(), device().machine(), 0);
}

TEST_P(Sampling, MinPComesAfterTopP) {
  // Top-p keeps the first three, and min-p the first two. The other way round, top-p would keep only the
  // first.
  constexpr std::array<float, 5> kWeights{8, 3, 1.5F, 1.4F, 1.3F};
  Case c;
  const Value logits = c.random(DType::kF32, 200, kWeights.size());
  for (size_t i = 0; i < c.data(logits).size(); ++i)
    c.data(logits)[i] = std::log(kWeights[i % kWeights.size()]);
  add_draws(c, logits, {sample_settings(1, 0, 0.725F, 1, 0.3F), sample_settings(1, 5, 0.725F, 1, 0.3F)});
  const std::vector<int32_t> tokens = tokens_of(c.run(device(), device().machine()));
  EXPECT_EQ(std::ranges::max(tokens), 1);
  EXPECT_NEAR(static_cast<double>(std::ranges::count(tokens, 1)), 200 * 3 / 11.,
              4 * std::sqrt(200 * 24 / 121.));
}

TEST_P(Sampling, FollowsTheFilteredDistribution) {
  // At temperature 2 the weights are as below. The top five sum to 25, and 0.85 of that takes four.
  constexpr std::array<float, 7> kWeights{3, 0.5F, 10, 2, 6, 1, 4};
  constexpr std::array<double, 7> kExpected{3 / 23., 0, 10 / 23., 0, 6 / 23., 0, 4 / 23.};
  constexpr uint32_t kDraws = 2000;
  Case c;
  const Value logits = c.random(DType::kF32, kDraws, kWeights.size());
  for (size_t i = 0; i < c.data(logits).size(); ++i)
    c.data(logits)[i] = 2 * std::log(kWeights[i % kWeights.size()]);
  add_draws(c, logits, {sample_settings(2, 5, 0.85F, 11)});

  const std::vector<int32_t> tokens = tokens_of(c.run(device(), device().machine()));
  for (size_t token = 0; token < kExpected.size(); ++token) {
    const double p = kExpected[token], deviation = std::sqrt(kDraws * p * (1 - p));
    EXPECT_NEAR(static_cast<double>(std::ranges::count(tokens, token)), kDraws * p, 4 * deviation)
        << "token " << token;
  }
}

}  // namespace
}  // namespace headrace
