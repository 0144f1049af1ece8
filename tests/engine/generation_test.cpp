#include <algorithm>
#include <deque>
#include <numeric>
#include <stdexcept>

#include "support/devices.h"
#include "support/loaded.h"

namespace headrace::llm {
namespace {

using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::SizeIs;

constexpr uint32_t kVocab = 67;
const std::string kModel = "llama_long";

std::vector<int32_t> counting(size_t length, int32_t first = 1) {
  std::vector<int32_t> tokens(length);
  for (int32_t& token : tokens) token = first++ % static_cast<int32_t>(kVocab);
  return tokens;
}

/// Sampling keeps a random model out of the short cycles into which greedy decoding falls.
GenerateOptions sampled(uint32_t tokens) { return {.max_tokens = tokens, .temperature = 1, .seed = 7}; }

GenerateOptions with_logits(GenerateOptions options) {
  options.logits = true;
  return options;
}

class Generate : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Generate);

TEST_P(Generate, GreedyTakesTheLargestLogit) {
  const Generation result = Loaded(device(), kModel).generate(counting(5), {.max_tokens = 8, .logits = true});
  ASSERT_THAT(result.logits, SizeIs(8 * kVocab));
  for (size_t i = 0; i < 8; ++i) {
    const auto row = std::span(result.logits).subspan(i * kVocab, kVocab);
    EXPECT_EQ(result.tokens.at(i), std::ranges::max_element(row) - row.begin());
  }
}

TEST_P(Generate, QueuedLaunchesAgreeWithStepsFedByTheHost) {
  Loaded loaded(device(), kModel);
  const std::vector<int32_t> prompt = counting(5);
  loaded.generate(prompt, sampled(3));  // so that later launches straddle the ends of the rings
  const Generation queued = loaded.generate(prompt, sampled(140));
  const Generation stepped = loaded.generate(prompt, with_logits(sampled(140)));
  ASSERT_THAT(queued.tokens, SizeIs(140));
  EXPECT_EQ(queued.tokens, stepped.tokens);

  std::vector<int32_t> all = prompt;
  all.insert(all.end(), queued.tokens.begin(), queued.tokens.end() - 1);
  EXPECT_EQ(loaded.session.forced_logits(all, 4), stepped.logits);
}

TEST_P(Generate, EachRowOfABatchMatchesThatRowAlone) {
  constexpr uint32_t kSteps = 4;
  Model model(device(), TestCheckpoint(config_of(kModel)).path(), {.max_context = 128}, {.sequences = 17});
  Session alone(model);
  Runner runner(model);
  const std::vector<int32_t> firsts = counting(16, 0);
  // A batch may sum in another order, and then rounds to bf16 differently now and then.
  const float tolerance = reference_of(kModel).bf16_error;
  for (const uint32_t batch : {1, 2, 3, 5, 7, 8, 9, 16}) {
    std::deque<Sequence> sequences;
    std::vector<Segment> rows;
    for (uint32_t i = 0; i < batch; ++i) {
      runner.prefill(sequences.emplace_back(model.pages()), counting(i * 31 % 67, static_cast<int32_t>(i)));
      rows.push_back({&sequences.back(), {&firsts[i], 1}, 1, ops::sample_settings(1, 0, 1, i)});
    }
    std::vector<float> together;
    for (Segment& row : rows) row.logits = &together;
    runner.run(runner.plan(rows), kSteps, {});

    for (uint32_t i = 0; i < batch; ++i) {
      const std::vector<float> expected =
          alone.forced_logits(sequences[i].tokens(), sequences[i].length() - kSteps);
      for (uint32_t step = 0; step < kSteps; ++step) {
        EXPECT_LE(relative_error(std::span(together).subspan((step * batch + i) * kVocab, kVocab),
                                 std::span(expected).subspan(step * kVocab, kVocab)),
                  tolerance)
            << "row " << i << " of " << batch << ", step " << step;
      }
    }
  }
}

// The steps are cheap enough for launches of 16, so rows end while many steps are queued.
TEST_P(Generate, RowsThatEndLeaveTheOthersAsTheyWere) {
  constexpr uint32_t kSteps = 80;
  Model model(device(), TestCheckpoint(config_of(kModel)).path(), {.max_context = 128}, {.sequences = 32});
  Runner runner(model, {StepCosts{.row_ns = 1}});
  const std::vector<int32_t> firsts = counting(32);
  const auto draws = [&](const std::map<size_t, uint32_t>& stopped,
                         const std::map<size_t, uint32_t>& limited) {
    std::deque<Sequence> sequences;
    std::vector<Segment> rows;
    for (size_t i = 0; i < firsts.size(); ++i) {
      rows.push_back(
          {&sequences.emplace_back(model.pages()), {&firsts[i], 1}, 1, ops::sample_settings(1, 0, 1, i)});
      if (limited.contains(i)) rows.back().most_steps = limited.at(i);
    }
    std::vector<std::vector<int32_t>> tokens(rows.size());
    runner.run(runner.plan(rows), kSteps, {[&](size_t i, const Drawn& drawn) {
                 tokens[i].push_back(drawn.token);
                 return !stopped.contains(i) || tokens[i].size() < stopped.at(i);
               }});
    for (size_t i = 0; i < rows.size(); ++i) EXPECT_EQ(sequences[i].length(), tokens[i].size());
    return tokens;
  };
  std::vector<std::vector<int32_t>> expected = draws({}, {});
  const std::map<size_t, uint32_t> stopped{{0, 1}, {7, 16}, {31, 41}}, limited{{1, 1}, {8, 17}, {30, 64}};
  for (const auto& ends : {stopped, limited}) {
    for (const auto& [row, count] : ends) expected[row].resize(count);
  }
  EXPECT_EQ(draws(stopped, limited), expected);

  // Once half of the rows have ended, a smaller program should take over.
  std::map<size_t, uint32_t> half;
  for (uint32_t row = 0; row < 16; ++row) half[row] = 1 + row;
  EXPECT_THAT(draws({}, half).back(), SizeIs(16));
  EXPECT_LT(draws(half, {}).back().size(), 16 + 2 * 16);
}

TEST_P(Generate, LaunchesNoTablesThatBreakAPrecondition) {
  Model model(device(), TestCheckpoint(config_of(kModel)).path(), {}, {.sequences = 2});
  Sequence shared(model.pages());
  const std::vector<int32_t> token{1};
  EXPECT_THAT([&] { Runner(model).logits({{&shared, token}, {&shared, token}}); },
              is_refused("`require distinct slots`"));
  EXPECT_EQ(shared.length(), 0);
}

TEST_P(Generate, AStepRepeatsBitForBit) {
  Loaded loaded(device(), "qwen3");
  const std::vector<int32_t> prompt = counting(70);
  const GenerateOptions options{.max_tokens = 1, .temperature = 1, .top_p = 0.9F, .seed = 1, .logits = true};
  loaded.generate(prompt, options);  // from here on, all but the last token are in the prefix cache
  const Generation first = loaded.generate(prompt, options);
  for (int repeat = 1; repeat < (on_gpu() ? 1000 : 50); ++repeat) {
    const Generation again = loaded.generate(prompt, options);
    ASSERT_EQ(again.logits, first.logits) << "repeat " << repeat;
    ASSERT_EQ(again.tokens, first.tokens) << "repeat " << repeat;
  }
}

TEST_P(Generate, SeedsDecideTheDraw) {
  Loaded loaded(device(), kModel);
  const auto draw = [&](std::optional<uint64_t> seed) {
    return loaded.generate(counting(3), {.max_tokens = 20, .temperature = 4, .seed = seed}).tokens;
  };
  EXPECT_EQ(draw(1), draw(1));
  EXPECT_NE(draw(1), draw(2));
  EXPECT_NE(draw(std::nullopt), draw(std::nullopt));
}

TEST_P(Generate, StopsOnEveryKindOfEndTokenUnlessToldToIgnoreThem) {
  const std::vector<int32_t> prompt = counting(5);
  const std::vector<int32_t> free = Loaded(device(), kModel).generate(prompt, sampled(40)).tokens;
  const std::string end = std::to_string(free[20]);
  const std::vector expected(free.begin(), std::ranges::find(free, free[20]) + 1);
  const auto expect_stop = [&](const TempFolder& checkpoint, GenerateOptions options) {
    Loaded loaded(device(), checkpoint);
    const Generation stopped = loaded.generate(prompt, options);
    EXPECT_EQ(stopped.tokens, expected);
    EXPECT_EQ(stopped.finish_reason, FinishReason::kStop);
    options.ignore_eos = true;
    const Generation ignored = loaded.generate(prompt, options);
    EXPECT_EQ(ignored.tokens, free);
    EXPECT_EQ(ignored.finish_reason, FinishReason::kLength);
  };

  const TestCheckpoint in_config(replaced(config_of(kModel), "null", end));
  in_config.write("generation_config.json", R"({"eos_token_id": [1000, 1001]})");
  expect_stop(in_config, sampled(40));

  const TestCheckpoint in_generation_config(replaced(config_of(kModel), "null", "1000"));
  in_generation_config.write("generation_config.json", R"({"eos_token_id": [1001, )" + end + "]}");
  expect_stop(in_generation_config, sampled(40));

  GenerateOptions from_caller = sampled(40);
  from_caller.stop_tokens = {free[20]};
  expect_stop(TestCheckpoint(config_of(kModel)), from_caller);
}

TEST_P(Generate, EndsWithTheContext) {
  Loaded loaded(device(), kModel, {.max_context = 64});
  for (const size_t length : {1, 50, 63, 64}) {
    const Generation result = loaded.generate(counting(length), {});
    EXPECT_THAT(result.tokens, SizeIs(64 - length));
    EXPECT_EQ(result.finish_reason, FinishReason::kLength);
  }
  // This prompt's last step has dead rows beyond the context.
  loaded.generate(counting(6), {.max_tokens = 1});
  EXPECT_THAT(loaded.generate(counting(63), {.max_tokens = 100}).tokens, SizeIs(1));
  EXPECT_THAT(loaded.generate(counting(6), {.max_tokens = 0}).tokens, SizeIs(0));
}

TEST_P(Generate, ReusesTheLongestCommonPrefix) {
  Loaded loaded(device(), "qwen2_mixed");
  const Reference reference = reference_of("qwen2_mixed");
  const auto expect_cached = [&](size_t length, uint32_t cached) {
    const Generation result =
        loaded.generate(std::span(reference.tokens).first(length), with_logits(sampled(1)));
    EXPECT_EQ(result.cached_tokens, cached);
    EXPECT_LE(relative_error(result.logits, reference.logits[length - 1]), 2 * reference.bf16_error);
  };
  expect_cached(21, 0);
  expect_cached(70, 21);
  expect_cached(70, 69);
  expect_cached(10, 9);

  std::vector<int32_t> other(reference.tokens.begin(), reference.tokens.begin() + 40);
  other[35] = (other[35] + 1) % static_cast<int32_t>(kVocab);
  const std::vector<int32_t> answer = loaded.generate(other, sampled(30)).tokens;
  other.insert(other.end(), answer.begin(), answer.end());
  other.push_back(0);
  EXPECT_EQ(loaded.generate(other, sampled(1)).cached_tokens, 69);  // the last answer was never an input
  expect_cached(72, 70);                                            // a branch leaves the trunk as it was
}

TEST_P(Generate, WorksAfterTheCallbackStopsItOrThrows) {
  Loaded loaded(device(), kModel);
  const std::vector<int32_t> prompt = counting(5);
  const std::vector<int32_t> whole = loaded.generate(prompt, sampled(50)).tokens;

  std::vector<int32_t> seen;
  const Generation stopped = loaded.session.stream(prompt, sampled(50), [&](int32_t token) {
    seen.push_back(token);
    return seen.size() < 18;
  });
  EXPECT_EQ(stopped.finish_reason, FinishReason::kCancelled);
  EXPECT_EQ(stopped.tokens, seen);
  EXPECT_THAT(seen, ElementsAreArray(whole.data(), 18));

  // Going on from there reads what the cancelled run left in the cache.
  std::vector<int32_t> longer = prompt;
  longer.insert(longer.end(), seen.begin(), seen.end());
  const Generation rest = loaded.generate(longer, sampled(32));
  EXPECT_EQ(rest.cached_tokens, longer.size() - 1);
  EXPECT_THAT(rest.tokens, ElementsAreArray(whole.data() + 18, 32));

  const auto throwing = [](int32_t) -> bool { throw std::out_of_range("from the callback"); };
  EXPECT_THROW(loaded.session.stream(prompt, sampled(50), throwing), std::out_of_range);
  const auto reentering = [&](int32_t) { return loaded.generate(prompt, sampled(1)).tokens.empty(); };
  EXPECT_THAT([&] { loaded.session.stream(prompt, sampled(50), reentering); },
              is_refused("already generating"));
  EXPECT_EQ(loaded.generate(prompt, sampled(50)).tokens, whole);
}

TEST_P(Generate, WorksAfterAnInterruptInPrefillOrDecode) {
  int polls_left = -1;
  Loaded loaded(device(), "qwen3_long",
                {.max_context = 128, .interrupted = [&] { return polls_left-- == 0; }});
  const Reference reference = reference_of("qwen3_long");
  const std::span prompt = std::span(reference.tokens).first(97);
  const Generation whole = loaded.generate(prompt, with_logits(sampled(20)));
  for (const int polls : {0, 3, 7, 15}) {  // each step has a poll or more
    SCOPED_TRACE(fmt::format("{} polls", polls));
    loaded.model.pages().clear_prefix_cache();
    polls_left = polls;
    EXPECT_THROW(loaded.generate(prompt, sampled(20)), Interrupted);
    // With what that call has cached, the last token may take another kind of step, which rounds differently.
    EXPECT_LE(gate_share(loaded.generate(prompt, with_logits(sampled(1))).logits, reference, 96), 1);
    loaded.model.pages().clear_prefix_cache();
    EXPECT_EQ(loaded.generate(prompt, with_logits(sampled(20))).logits, whole.logits);
  }
}

TEST_P(Generate, AnInterruptedLoadKeepsNoMemory) {
  int polls = 0;
  EXPECT_THROW(Loaded(device(), kModel, {.interrupted = [&] { return ++polls == 8; }}), Interrupted);
  EXPECT_EQ(device().allocated_bytes(), 0);
}

TEST_P(Generate, ANanWeightFailsOnlyTheRequestsThatMeetIt) {
  Loaded loaded(device(), TestCheckpoint(config_of(kModel), poisoned_weights(config_of(kModel))));
  const GenerateOptions one_step = with_logits(sampled(1));
  const Generation clean = loaded.generate(counting(4), one_step);

  for (const size_t length : {kPoisoned, kPoisoned + 5}) {  // met in decode, and in prefill
    EXPECT_THAT([&] { loaded.generate(counting(length), sampled(40)); },
                testing::ThrowsMessage<DeviceError>(HasSubstr("not finite")));
    EXPECT_EQ(loaded.generate(counting(4), one_step).logits, clean.logits);
  }
}

TEST_P(Generate, RandomWeightsNeedOnlyAConfigAndKeepTheirScale) {
  const TempFolder folder;
  folder.write("config.json", replaced(config_of(kModel), R"(layers": 2)", R"(layers": 40)"));
  const Generation result =
      Loaded(device(), folder, {.random_weights = true}).generate(counting(3), with_logits(sampled(1)));
  const double squares =
      std::inner_product(result.logits.begin(), result.logits.end(), result.logits.begin(), 0.0);
  EXPECT_NEAR(std::sqrt(squares / kVocab), 1, 0.5);
}

TEST_P(Generate, RefusesBadRequestsAndGoesOn) {
  Loaded loaded(device(), kModel, {.max_context = 40});
  const auto request = [&](const std::vector<int32_t>& prompt, const GenerateOptions& options = {}) {
    return [=, &loaded] { loaded.generate(prompt, options); };
  };
  EXPECT_THAT(request({}), is_refused("empty"));
  EXPECT_THAT(request({1, 67}), is_refused("id 67", "vocab_size is 67"));
  EXPECT_THAT(request({-1, 2}), is_refused("id -1"));
  EXPECT_THAT(request(counting(41)), is_refused("41 tokens", "40"));
  EXPECT_THAT(request({1}, {.temperature = -1}), is_refused("temperature is -1"));
  EXPECT_THAT(request({1}, {.temperature = NAN}), is_refused("temperature"));
  EXPECT_THAT(request({1}, {.top_p = 1.5F}), is_refused("top_p is 1.5"));
  EXPECT_THAT(loaded.generate(counting(3), sampled(2)).tokens, SizeIs(2));
}

TEST_P(Generate, RefusesAModelTooBigBeforeAllocating) {
  const TempFolder folder;
  folder.write("config.json",
               R"({"model_type": "llama", "intermediate_size": 1000000, "num_hidden_layers": 1000})");
  EXPECT_THAT([&] { Loaded(device(), folder, {.random_weights = true}); },
              is_refused("too big", "GiB for weights"));
}

}  // namespace
}  // namespace headrace::llm
