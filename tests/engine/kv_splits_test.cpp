// KV splits: how they are assigned, and decoding with them.
#include "engine/kv_splits.h"

#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "support/devices.h"
#include "support/loaded.h"

namespace headrace::llm {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// Heads of 64 have pages of 64 positions, and larger ones pages of 32.
KvGroup group_of(uint32_t head_dim, uint32_t window = 0, uint32_t layers = 1) {
  return {{.kv_heads = 1, .head_dim = head_dim, .window = window}, 0, std::vector<uint32_t>(layers)};
}

TEST(KvSplits, GoToTheLongSequenceAndOnlyIfThatGainsEnough) {
  const auto ids = [](const std::vector<uint32_t>& lengths) {
    return assign_splits({.splits = 6, .least_gain = 12}, std::array{group_of(64)}, lengths).full;
  };
  EXPECT_THAT(ids({100, 16384, 100}), ElementsAre(0, 1, 2, 1, 1, 1));
  EXPECT_THAT(ids({4096, 4096, 4096}), ElementsAre(0, 1, 2, 0, 1, 2));
  EXPECT_THAT(ids({14 * 64}), IsEmpty());
  EXPECT_THAT(ids({15 * 64}), testing::SizeIs(6));
  EXPECT_THAT(ids(std::vector(6, 9999U)), IsEmpty());
}

TEST(KvSplits, AreAddedToACrowdedBatchOnlyForSequencesFarLongerThanTheRest) {
  const auto ids = [](uint32_t batch, uint32_t usual, uint32_t first) {
    std::vector lengths(batch, usual);
    lengths[0] = first;
    return assign_splits({.splits = 16, .least_gain = 12, .largest_batch = 32}, std::array{group_of(128)},
                         lengths)
        .full;
  };
  EXPECT_EQ(std::ranges::count(ids(16, 100, 30000), 0), 17);
  EXPECT_THAT(ids(32, 3000, 30000), testing::SizeIs(48));
  EXPECT_THAT(ids(32, 100, 1000), IsEmpty());
  EXPECT_THAT(ids(16, 30000, 30000), IsEmpty());
  EXPECT_THAT(ids(32, 20000, 30000), IsEmpty());
  EXPECT_THAT(ids(64, 100, 30000), IsEmpty());
}

TEST(KvSplits, OfAWindowAreWorthWhatItHolds) {
  const auto shape = [](const KvGroup& windowed, const std::vector<uint32_t>& lengths) {
    constexpr SplitRule kRule{.splits = 32, .least_gain = 12, .window_splits = 8};
    const StepShape own =
        assign_splits(kRule, std::array{windowed, group_of(512)}, lengths).shape(lengths.size());
    return std::pair{own.kv_splits, own.window_splits};
  };
  EXPECT_EQ(shape(group_of(256, 1024, 5), {32768}), std::pair(32U, 8U));
  EXPECT_EQ(shape(group_of(256, 1024, 5), {256}), std::pair(0U, 0U));
  EXPECT_EQ(shape(group_of(256, 1024, 5), std::vector(8, 32768U)), std::pair(32U, 0U));
  EXPECT_EQ(shape(group_of(64, 128), {32768}), std::pair(32U, 0U));
}

TEST(KvSplits, OfARoundAreSharedByAsManyRowsAsFit) {
  const auto splits = [](uint32_t sequences, uint32_t span, uint32_t longest) {
    return round_splits({.splits = 6, .least_gain = 12, .most_together = 4}, std::array{group_of(128)},
                        sequences, span, longest);
  };
  EXPECT_THAT(splits(1, 4, 4096).full, ElementsAre(0, 0, 0, 0, 0, 0));
  EXPECT_THAT(splits(1, 6, 4096).full, ElementsAre(0, 0, 0, 3, 3, 3));
  EXPECT_THAT(splits(4, 8, 4096).full, ElementsAre(0, 4, 8, 12, 16, 20, 24, 28));
  EXPECT_EQ(splits(1, 5, 32768).together, 1);
  EXPECT_EQ(splits(1, 4, 256).shape(1, 4), (StepShape{.span = 4}));
  EXPECT_EQ(longest_split(splits(1, 6, 3000), std::vector(6, 3000U)), 1000);
}

TEST(KvSplits, CoverWhatEachSequenceSeesOnceInNearlyEqualPages) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<uint32_t> lengths(1 + random() % 8);
    for (uint32_t& length : lengths) length = random() % (1U << random() % 14);
    const KvGroup group = group_of(128, round % 2 * (1 + random() % 700));
    const auto count = static_cast<uint32_t>(lengths.size() + 1 + random() % 20);
    const Splits splits = assign_splits({.splits = count, .window_splits = count}, {&group, 1}, lengths);
    const std::span<const int32_t> sequence_ids = splits.of(group);
    ASSERT_EQ(sequence_ids.size(), count);
    std::vector<int32_t> spans;
    append_spans(splits, group, lengths, spans);

    std::vector<uint32_t> covered = lengths, pages = lengths;
    for (size_t i = 0; i < lengths.size(); ++i) {
      covered[i] -= std::min(lengths[i], group.window - 1);
      pages[i] = ceil_div(lengths[i], 32U) - covered[i] / 32;
    }
    for (size_t part = 0; part < sequence_ids.size(); ++part) {
      const auto owner = static_cast<size_t>(sequence_ids[part]);
      const auto last = static_cast<uint32_t>(spans[2 * part]),
                 first = static_cast<uint32_t>(spans[2 * part + 1]);
      ASSERT_TRUE(part >= lengths.size() || owner == part);
      ASSERT_EQ(first, std::exchange(covered[owner], last));
      const auto siblings = static_cast<uint32_t>(std::ranges::count(sequence_ids, sequence_ids[part]));
      ASSERT_LE(last - first, 32 * ceil_div(pages[owner], siblings));
    }
    ASSERT_EQ(covered, lengths);
  }
}

class SplitDecode : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(SplitDecode);

// The multi-step run that starts at position 256 is the first to be split.
TEST_P(SplitDecode, TakesOverInMidRunAndDoesNotDependOnWhereARunBegan) {
  Model model(device(), TestCheckpoint(config_of("llama_long")).path(), {.max_context = 300});
  const std::vector<int32_t> prompt = reference_of("llama_long").tokens;
  const auto logits_of = [&](const SplitRule& rule, std::initializer_list<uint32_t> runs) {
    Runner runner(model, {.splits = rule});
    Sequence sequence(model.pages());
    runner.prefill(sequence, std::span(prompt).first(252));
    std::vector<float> logits;
    int32_t token = 5;
    const Step step =
        runner.plan(std::array{Segment{.sequence = &sequence, .tokens = {&token, 1}, .logits = &logits}});
    const auto on_token = [&](size_t, const Drawn& drawn) {
      token = drawn.token;
      return true;
    };
    for (const uint32_t steps : runs) runner.run(step, steps, {on_token});
    return logits;
  };
  constexpr SplitRule kRule{.splits = 4, .least_gain = 4};
  const std::vector<float> whole = logits_of({}, {8}), split = logits_of(kRule, {8});
  EXPECT_EQ(logits_of(kRule, {3, 2, 3}), split);

  const size_t vocab = model.config().vocab;
  EXPECT_TRUE(std::equal(whole.begin(), whole.begin() + 4 * vocab, split.begin()));
  EXPECT_LE(
      relative_error(std::span(split).subspan(4 * vocab, vocab), std::span(whole).subspan(4 * vocab, vocab)),
      reference_of("llama_long").bf16_error);
}

TEST_P(SplitDecode, OfACrowdedBatchAgreesWithThePlainProgram) {
  const Reference reference = reference_of("llama_long");
  constexpr SplitRule kRule{.splits = 8, .largest_batch = 64};
  for (const uint32_t batch : {32, 64}) {
    Model model(device(), TestCheckpoint(config_of("llama_long")).path(), {.max_context = 300},
                {.sequences = batch});
    std::vector<uint32_t> lengths(batch);
    for (uint32_t i = 5; i < batch; i += 8) lengths[i] = i == 5 ? 252 : i / 2;
    ASSERT_THAT(assign_splits(kRule, model.kv_groups(), lengths).full, testing::SizeIs(batch + 8));
    const auto logits_of = [&](const SplitRule& rule) {
      Runner runner(model, {.splits = rule});
      std::deque<Sequence> sequences;
      std::vector<Segment> rows;
      for (uint32_t i = 0; i < batch; ++i) {
        Sequence& sequence = sequences.emplace_back(model.pages());
        runner.prefill(sequence, std::span(reference.tokens).first(lengths[i]));
        rows.push_back({&sequence, {&reference.tokens[i], 1}});
      }
      return runner.logits(rows);
    };
    const std::vector<float> whole = logits_of({}), split = logits_of(kRule);
    const size_t vocab = model.config().vocab;
    for (size_t first = 0; first < whole.size(); first += vocab) {
      EXPECT_LE(
          relative_error(std::span(split).subspan(first, vocab), std::span(whole).subspan(first, vocab)),
          reference.bf16_error);
    }
  }
}

}  // namespace
}  // namespace headrace::llm
