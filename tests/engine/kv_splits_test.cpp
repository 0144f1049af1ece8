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

TEST(KvSplits, GoToTheLongSequenceAndOnlyIfThatGainsEnough) {
  constexpr SplitRule kRule{.splits = 6, .least_gain = 12};
  EXPECT_THAT(assign_splits(kRule, std::array{100U, 16384U, 100U}, 64), ElementsAre(0, 1, 2, 1, 1, 1));
  EXPECT_THAT(assign_splits(kRule, std::array{4096U, 4096U, 4096U}, 64), ElementsAre(0, 1, 2, 0, 1, 2));
  EXPECT_THAT(assign_splits(kRule, std::array{14U * 64}, 64), IsEmpty());
  EXPECT_THAT(assign_splits(kRule, std::array{15U * 64}, 64), testing::SizeIs(6));
  EXPECT_THAT(assign_splits(kRule, std::vector(6, 9999U), 64), IsEmpty());
}

TEST(KvSplits, CoverEachSequenceOnceInNearlyEqualPages) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<uint32_t> lengths(1 + random() % 8);
    for (uint32_t& length : lengths) length = random() % (1U << random() % 14);
    const SplitRule rule{.splits = static_cast<uint32_t>(lengths.size() + 1 + random() % 20)};
    const std::vector<int32_t> sequence_ids = assign_splits(rule, lengths, 32);
    ASSERT_EQ(sequence_ids.size(), rule.splits);
    std::vector<int32_t> spans;
    append_spans(sequence_ids, lengths, 32, spans);

    std::vector<uint32_t> covered(lengths.size());
    for (size_t part = 0; part < sequence_ids.size(); ++part) {
      const auto owner = static_cast<size_t>(sequence_ids[part]);
      const auto last = static_cast<uint32_t>(spans[2 * part]),
                 first = static_cast<uint32_t>(spans[2 * part + 1]);
      ASSERT_TRUE(part >= lengths.size() || owner == part);
      ASSERT_EQ(first, std::exchange(covered[owner], last));
      const auto siblings = static_cast<uint32_t>(std::ranges::count(sequence_ids, sequence_ids[part]));
      ASSERT_LE(last - first, 32 * ceil_div(ceil_div(lengths[owner], 32U), siblings));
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

}  // namespace
}  // namespace headrace::llm
