// The operators that follow the LM head: process_logits and logprobs.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>

#include "check/edited.h"
#include "compiler/case.h"
#include "compiler/compile.h"
#include "ops/logprobs/op.h"
#include "ops/process_logits/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;
using ops::Edit;

template <class Row>
Value table_of(Case& c, const std::vector<Row>& items, uint32_t rows) {
  std::vector<int32_t> words(items.size() * sizeof(Row) / 4);
  std::memcpy(words.data(), items.data(), words.size() * 4);
  return c.integers(rows, words);
}

struct Processing {
  std::vector<ops::ProcessSettings> settings;
  std::vector<uint32_t> masks;
  std::vector<Edit> edits;

  void add_to(Case& c, Value logits) {
    const auto rows = static_cast<uint32_t>(settings.size());
    edits.resize(round_up<size_t>(edits.size() + 1, ops::kEditsPerTile), {.addend = NAN});
    masks.resize(size_t{rows} * ops::mask_words(c.graph[logits].shape.cols));
    const Value mask_table = table_of(c, masks, rows), settings_table = table_of(c, settings, rows);
    c.graph.output("y", ops::process_logits(c.graph, logits, mask_table, settings_table,
                                            table_of(c, edits, edits.size() / ops::kEditsPerTile)));
  }

  /// Edits none, a few, or about half of the tokens.
  ops::EditList add_random_list(Case& c, uint32_t tokens) {
    const auto begin = static_cast<int32_t>(edits.size());
    const uint32_t share = std::array{0U, 1U, 500U}[c.below(3)];
    for (uint32_t token = tokens; token-- > 0;) {
      if (c.below(1000) >= share) continue;
      edits.push_back({token | c.below(2) * Edit::kRepeated,
                       c.below(20) == 0 ? -INFINITY : static_cast<float>(c.below(400)) / 100 - 2});
    }
    return {begin, static_cast<int32_t>(edits.size())};
  }
};

class ProcessLogits : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(ProcessLogits);

TEST_P(ProcessLogits, MasksThenAppliesTheSharedListAndThenTheRowsOwn) {
  Case c;
  const Value logits = c.random(kF32, 1, 8);
  c.data(logits) = {1, 1, -1, 1, 1, NAN, INFINITY, 1};
  constexpr uint32_t kRepeated = Edit::kRepeated;
  Processing{.settings = {{.shared = {1, 5}, .own = {5, 11}, .repetition_penalty = 2, .is_masked = 1}},
             .masks = {0b1100'1111},
             .edits = {{7, 9},
                       {0, 3},
                       {1, -INFINITY},
                       {4, -INFINITY},
                       {6, -INFINITY},
                       {0 | kRepeated, -0.5F},
                       {1 | kRepeated, 1},
                       {2 | kRepeated, 0},
                       {3, 0.25F},
                       {4, 1},
                       {5, 1},
                       {7, 9}}}
      .add_to(c, logits);
  EXPECT_THAT(
      c.run(device(), device().machine()).at("y"),
      testing::ElementsAre(1.5F, ops::kSuppressed, -2, 1.25F, ops::kMasked, testing::IsNan(), INFINITY, 1));
}

TEST_P(ProcessLogits, MatchesTheEvaluatorForAnyShapeAndLists) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    Case c(seed);
    const uint32_t rows = 1 + c.below(seed < 8 ? 5 : 40), tokens = 1 + c.below(seed % 2 == 0 ? 3000 : 60000);
    Processing processing;
    const ops::EditList shared = processing.add_random_list(c, tokens);
    for (uint32_t row = 0; row < rows; ++row) {
      processing.settings.push_back({.shared = c.below(2) == 0 ? shared : ops::EditList{},
                                     .own = processing.add_random_list(c, tokens),
                                     .repetition_penalty = 0.5F + static_cast<float>(c.below(100)) / 50,
                                     .is_masked = c.below(2)});
      for (uint32_t word = 0; word < ops::mask_words(tokens); ++word)
        processing.masks.push_back(c.below(UINT32_MAX));
    }
    processing.add_to(c, c.random(kF32, rows, tokens, 3));
    Machine machine = device().machine();
    machine.streams = 1 + seed / 2 % 2;
    // Element by element, since a row's norm is that of its masked logits.
    const std::vector<float> expected = c.evaluated().at("y"), actual = c.run(device(), machine).at("y");
    for (size_t i = 0; i < expected.size(); ++i)
      ASSERT_NEAR(actual[i], expected[i], 4e-6) << "element " << i << " with seed " << seed;
  }
}

TEST(ProcessLogitsRules, TheCheckerHoldsItToItsRowsMaskAndLists) {
  Graph g;
  const Value logits = g.input("x", {.dtype = kF32, .rows = 2, .cols = 2048});
  const Value masks = g.input("masks", {.dtype = kI32, .rows = 2, .cols = 64});
  const Value settings = g.input("settings", {.dtype = kI32, .rows = 2, .cols = ops::kProcessSettingsWords});
  const Value edits = g.input("edits", {.dtype = kI32, .rows = 9, .cols = ops::kEditTileCols});
  g.output("y", ops::process_logits(g, logits, masks, settings, edits));
  const std::string text = to_text(compile(g, Machine::cpu(4)));
  EXPECT_EQ(verdict(text), "passes");
  EXPECT_THAT(verdict(text, {{" col=1024", " col=896"}}), breaks("wrong result", "`col` is 896"));
  EXPECT_THAT(verdict(text, {{"load masks[0:1, 32:64]", "load masks[0:1, 0:32]"}}),
              breaks("wrong result", "masks"));
  EXPECT_THAT(verdict(text, {{"load masks[0:1, 0:32]", "load masks[1:2, 0:32]"}}),
              breaks("wrong result", "masks"));
  EXPECT_THAT(verdict(text, {{"settings[0, 3]", "settings[1, 3]"}}), breaks("unbalanced", "tiles"));
  EXPECT_THAT(verdict(text, {{"settings[0, 3]", "settings[1, 3]"}, {"settings[0, 3]", "settings[1, 3]"}}),
              breaks("wrong result", "`own_last`"));
  EXPECT_THAT(verdict(text, {{"511", "0"}, {"511", "0"}, {"511", "0"}, {"511", "0"}}),
              breaks("wrong result", "`shared_last`"));
  EXPECT_THAT(verdict(text, {{"tiles=9", "tiles=8"}}), breaks("unbalanced", "more tiles"));
}

std::vector<ops::Summary> summaries_in(const HostTensors& tensors) {
  const std::vector<float>& words = tensors.at("y");
  std::vector<ops::Summary> summaries(words.size() / ops::kSummaryWords);
  std::memcpy(static_cast<void*>(summaries.data()), words.data(), words.size() * 4);
  return summaries;
}

void add_logprobs(Case& c, Value logits, const std::vector<int32_t>& tokens,
                  const std::vector<ops::LogprobsSettings>& settings, uint32_t strip = ops::kSampleTileCols) {
  const Value token_table = c.integers(tokens.size(), tokens);
  c.graph.output("y",
                 ops::logprobs(c.graph, logits, token_table, table_of(c, settings, tokens.size()), strip));
}

class Logprobs : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Logprobs);

TEST_P(Logprobs, SummarisesARowAndLeavesOutOneThatWantsNothing) {
  Case c;
  const Value logits = c.random(kF32, 2, 4);
  c.data(logits) = {0, std::log(4.0F), std::log(2.0F), std::log(4.0F), NAN, NAN, NAN, NAN};
  add_logprobs(c, logits, {2, 1}, {{.passes = 1, .likeliest = 3, .ranked = 2}, {}});
  const std::vector<float> words = c.run(device(), device().machine()).at("y");
  std::vector<float> expected{std::log(4.0F), 11 / 4.0F, std::log(2.0F), 2, 0, 0, 0, 0, std::log(4.0F), 1,
                              std::log(4.0F), 3,         std::log(2.0F), 2};
  expected.resize(size_t{2} * ops::kSummaryWords);
  EXPECT_THAT(words, testing::Pointwise(testing::FloatNear(2e-6F), expected));
}

TEST_P(Logprobs, MatchesTheEvaluatorForAnyShapeAndOrder) {
  const std::vector<std::function<float(uint32_t, float)>> shapes{
      [](uint32_t, float logit) { return logit; }, [](uint32_t, float logit) { return std::round(logit); },
      [](uint32_t, float) { return -300.0F; },
      [](uint32_t token, float) { return 1e-2F * static_cast<float>(token); }};
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Case c(seed);
    const uint32_t rows = 1 + c.below(8), vocab = 1 + c.below(seed % 3 == 0 ? 30 : 30000);
    const Value logits = c.random(kF32, rows, vocab, 3);
    uint32_t seen = 0;
    for (float& logit : c.data(logits)) logit = shapes[seed % shapes.size()](seen++ % vocab, logit);
    std::vector<int32_t> tokens;
    std::vector<ops::LogprobsSettings> settings;
    for (uint32_t row = 0; row < rows; ++row) {
      tokens.push_back(static_cast<int32_t>(row == 0 ? vocab - 1 : c.below(vocab)));
      settings.push_back({.passes = row == 3 ? 0U : 1U,
                          .likeliest = row == 0 ? ops::kMostLikeliest : c.below(8),
                          .ranked = row % 2 == 0 ? tokens.back() : -1});
    }
    add_logprobs(c, logits, tokens, settings, (1 + c.below(3)) * ops::kSampleTileCols);
    Machine machine = device().machine();
    machine.streams = 1 + seed / 4 % 2;

    const std::vector<ops::Summary> expected = summaries_in(c.evaluated());
    std::vector<ops::Summary> actual = summaries_in(c.run(device(), machine));
    using Words = std::array<float, ops::kSummaryWords>;
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_NEAR(actual[i].sum, expected[i].sum, kFloatTolerance * expected[i].sum);
      actual[i].sum = expected[i].sum;
      ASSERT_EQ(bits_as<Words>(actual[i]), bits_as<Words>(expected[i]))
          << "summary " << i << " with seed " << seed;
    }
  }
}

TEST_P(Logprobs, ALogitThatIsNotFiniteSpoilsItsStripsSum) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Case c;
    const Value logits = c.random(kF32, 2, 5001);
    c.data(logits)[77] = c.data(logits).back() = bad;
    add_logprobs(c, logits, {0, 0}, {{.passes = 1, .likeliest = 5}, {.passes = 1}});
    std::vector<bool> is_nan;
    for (const ops::Summary& summary : summaries_in(c.run(device(), device().machine())))
      is_nan.push_back(std::isnan(summary.sum));
    EXPECT_THAT(is_nan, testing::ElementsAre(true, false, false, true));
  }
}

TEST(LogprobsRules, TheCheckerHoldsItToItsRowStripAndRegisters) {
  Graph g;
  const Value logits = g.input("x", {.dtype = kF32, .rows = 2, .cols = 8192});
  const Value tokens = g.input("tokens", {.dtype = kI32, .rows = 2});
  const Value settings = g.input("settings", {.dtype = kI32, .rows = 2, .cols = ops::kLogprobsSettingsWords});
  g.output("y", ops::logprobs(g, logits, tokens, settings, 4096));
  const std::string text = to_text(compile(g, Machine::cpu(4)));
  EXPECT_EQ(verdict(text), "passes");
  EXPECT_THAT(verdict(text, {{" col=4096", ""}}), breaks("wrong result", "`col` is 0"));
  EXPECT_THAT(verdict(text, {{"load tokens[0:1", "load tokens[1:2"}}), breaks("wrong result", "tokens"));
  EXPECT_THAT(verdict(text, {{"x[0:1, 0:8192]", "x[1:2, 0:8192]"}}), breaks("wrong result", "it needs"));
  EXPECT_THAT(verdict(text, {{"settings[0, 0]", "settings[0, 1]"}}), breaks("unbalanced", "repeats"));
  EXPECT_THAT(verdict(text, {{"settings[0, 0]", "settings[0, 1]"}, {"settings[0, 0]", "settings[0, 1]"}}),
              breaks("wrong result", "`passes`"));
  EXPECT_THAT(verdict(text, {{"settings[0, 2]", "settings[0, 1]"}, {"settings[0, 2]", "settings[0, 1]"}}),
              breaks("wrong result", "`first`"));
}

}  // namespace
}  // namespace headrace
