// Requests whose logits the sampler processes or summarises, beside requests that need none of that.
#include <cmath>
#include <numeric>
#include <random>
#include <regex>

#include "engine/engine.h"
#include "support/devices.h"
#include "support/loaded.h"

namespace headrace::llm {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

const std::string kSampledModel = "llama_long";  // with pages of 64, and 67 tokens

std::string config_with_vocab(uint32_t vocab) {
  return std::regex_replace(config_of(kSampledModel), std::regex(R"(("vocab_size": )67)"),
                            fmt::format("$01{}", vocab));
}

TokenMask mask_of(std::initializer_list<int32_t> tokens) {
  TokenMask mask(std::ranges::max(tokens) / 8 + 1);
  for (const int32_t token : tokens) mask[token / 8] |= 1 << token % 8;
  return mask;
}

/// The definitions of transformers and of OpenAI, over a whole row.
int32_t greedy_token(std::vector<float> logits, const GenerateOptions& options,
                     std::span<const int32_t> prompt, std::span<const int32_t> output) {
  for (const auto& [token, bias] : options.logit_bias.value_or(LogitBias{})) logits[token] += bias;
  for (int32_t token = 0; float& logit : logits) {
    const auto count = static_cast<float>(std::ranges::count(output, token));
    const float penalty = options.repetition_penalty.value_or(1);
    if (count > 0 || std::ranges::count(prompt, token) > 0)
      logit = logit > 0 ? logit / penalty : logit * penalty;
    if (count > 0)
      logit -= options.presence_penalty.value_or(0) + options.frequency_penalty.value_or(0) * count;
    token += 1;
  }
  for (const int32_t token : options.suppress_tokens.value_or(TokenIds{})) logits[token] = -INFINITY;
  return static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
}

double log_sum_exp(std::span<const float> logits) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(double{logit});
  return std::log(sum);
}

void expect_logprobs_of_plain_logits(const Event& event) {
  std::vector<float> largest(event.logprobs.size() - 1);
  std::ranges::partial_sort_copy(event.logits, largest, std::greater());
  const double total = log_sum_exp(event.logits);
  EXPECT_EQ(event.logprobs[0].token, event.token);
  for (const Logprob& own : event.logprobs) EXPECT_NEAR(own.value, event.logits[own.token] - total, 1e-4);
  for (size_t i = 0; i < largest.size(); ++i)
    EXPECT_EQ(event.logits[event.logprobs[1 + i].token], largest[i]);
}

/// Against the logits of the same position from another run, which may differ by what bf16 loses.
void expect_logprobs_near(std::span<const Logprob> logprobs, std::span<const float> logits) {
  const double norm = std::sqrt(std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0));
  static const double error = reference_of(kSampledModel).bf16_error;
  for (const Logprob& own : logprobs)
    ASSERT_NEAR(own.value, logits[own.token] - log_sum_exp(logits), error * norm);
}

class Sampled : public DeviceTest {
 protected:
  struct Record {
    std::vector<int32_t> prompt, tokens;
    GenerateOptions options;
    std::vector<Event> events;
  };

  void start(uint32_t contexts = 4, const std::string& config = config_of(kSampledModel),
             const TestTensors& tensors = {}) {
    const TestCheckpoint folder(config, tensors.empty() ? hashed_weights(config) : tensors);
    model_.emplace(device(), folder.path(), LLMOptions{.max_context = 512},
                   Demand{.wanted_contexts = contexts});
    const auto on_event = [this](const Event& event) {
      Record& record = records_.at(event.id);
      EXPECT_TRUE(record.events.empty() || !record.events.back().is_last());
      if (event.token) record.tokens.push_back(*event.token);
      record.events.push_back(event);
      on_event_(event);
    };
    engine_.emplace(*model_, Engine::Callbacks{on_event, [] { return false; }});
    pages_ = model_->pages().free_pages();
  }

  std::vector<int32_t> random_tokens(size_t count) {
    std::vector<int32_t> tokens(count);
    std::ranges::generate(tokens, [&] { return static_cast<int32_t>(random_() % model_->config().vocab); });
    return tokens;
  }

  RequestId submit(const std::vector<int32_t>& prompt, GenerateOptions options,
                   std::optional<TokenMask> mask = {}) {
    options.ignore_eos = options.stop_tokens.empty();
    records_.push_back({.prompt = prompt, .options = options});
    engine_->submit({*model_, records_.size() - 1, {prompt, model_->resolve(options), {}, std::move(mask)}});
    return records_.size() - 1;
  }

  void run_until_idle() {
    while (engine_->advance()) {
    }
  }

  /// Returns the records, and leaves the engine as it began.
  std::vector<Record> finish() {
    run_until_idle();
    EXPECT_EQ(engine_->load().running + engine_->load().waiting, 0);
    EXPECT_EQ(model_->pages().free_pages(), pages_);
    model_->pages().clear_prefix_cache();
    return std::exchange(records_, {});
  }

  static void expect_greedy(const Record& record) {
    ASSERT_THAT(record.tokens, SizeIs(*record.options.max_tokens));
    for (size_t i = 0; i < record.tokens.size(); ++i) {
      ASSERT_EQ(record.tokens[i], greedy_token(record.events[i].logits, record.options, record.prompt,
                                               std::span(record.tokens).first(i)))
          << "token " << i << " of request " << record.events[i].id;
    }
  }

  std::optional<Model> model_;
  std::optional<Engine> engine_;
  std::vector<Record> records_;
  std::function<void(const Event&)> on_event_ = [](const Event&) {};
  std::mt19937 random_{1};
  size_t pages_ = 0;
};
HEADRACE_ON_EVERY_DEVICE(Sampled);

TEST_P(Sampled, EachRowFollowsItsOwnSettingsWithStepsQueuedOrNot) {
  start(8);
  const auto run = [&](bool logits) {
    random_.seed(2);
    for (uint32_t i = 0; i < 7; ++i) {
      GenerateOptions options{.max_tokens = 10 + 13 * i, .logits = logits};
      if ((i & 1) != 0) options.repetition_penalty = 1.5F;
      if ((i & 2) != 0) options.presence_penalty = options.frequency_penalty = 0.25F;
      if ((i & 4) != 0) options.logit_bias = LogitBias{{random_tokens(1)[0], 3}};
      if (i == 5) options.suppress_tokens = random_tokens(20);
      submit(random_tokens(1 + random_() % 30), options);
    }
    return finish();
  };
  const std::vector<Record> stepped = run(true), queued = run(false);
  for (size_t i = 0; i < stepped.size(); ++i) {
    expect_greedy(stepped[i]);
    EXPECT_EQ(queued[i].tokens, stepped[i].tokens) << i;
  }
}

TEST_P(Sampled, TheSamplerDrawsWhatAStepDraws) {
  start();
  const std::vector<int32_t> prompt = random_tokens(5);
  const auto draws = [&](GenerateOptions options) {
    options.max_tokens = 300;  // past the end of the rings, and of a run
    options.temperature = 1;
    options.top_p = 0.9F;
    options.seed = 3;
    submit(prompt, options);
    return finish()[0].tokens;
  };
  EXPECT_EQ(draws({.logprobs = 0}), draws({}));
}

TEST_P(Sampled, EditsAndLogprobsHoldAcrossTheStripsOfAWideVocabulary) {
  start(20, config_with_vocab(on_gpu() ? 128256 : 9001));
  for (const uint32_t batch : {1, 20}) {
    for (uint32_t i = 0; i < batch; ++i) {
      GenerateOptions options{.max_tokens = 4, .logits = true, .presence_penalty = 2};
      options.logit_bias = LogitBias{{random_tokens(1)[0], 50}, {model_->config().vocab - 1, 49}};
      if (i % 2 == 0) options.logprobs = 3;
      submit(random_tokens(2), options);
    }
    for (const Record& record : finish()) {
      expect_greedy(record);
      for (const Event& event : record.events) {
        ASSERT_THAT(event.logprobs, SizeIs(record.options.logprobs ? 4 : 0));
        if (record.options.logprobs) expect_logprobs_of_plain_logits(event);
      }
    }
  }
}

TEST_P(Sampled, RowsWhoseEditsFindNoRoomTakeTurns) {
  constexpr int32_t kWideVocab = 5000;
  start(20, config_with_vocab(kWideVocab));
  for (uint32_t i = 0; i < 20; ++i) {
    LogitBias bias;
    for (int32_t token = 0; token < kWideVocab; ++token)
      bias.emplace_back(token, static_cast<float>(random_() % 4096) / 256);
    submit(random_tokens(2), {.max_tokens = 4, .logits = true, .logit_bias = bias});
  }
  std::vector<RequestId> order;
  on_event_ = [&](const Event& event) { order.push_back(event.id); };
  for (const Record& record : finish()) expect_greedy(record);
  EXPECT_GT(std::ranges::find(order, 19) - order.begin(), 20);
}

TEST_P(Sampled, ChainsWhoseEditsFindNoRoomTakeTurnsToo) {
  constexpr int32_t kWideVocab = 5000;
  start(20, config_with_vocab(kWideVocab));
  engine_->draft_with(drafting_of({.draft_tokens = 2}, model_->config()));
  for (int32_t i = 0; i < 20; ++i) {
    LogitBias bias;
    for (int32_t token = 0; token < kWideVocab; ++token) bias.emplace_back(token, token == i ? 100 : 1);
    submit({i, i, i}, {.max_tokens = 7, .logit_bias = bias});
  }
  std::vector<RequestId> order;
  on_event_ = [&](const Event& event) { order.push_back(event.id); };
  for (int32_t i = 0; const Record& record : finish()) {
    EXPECT_THAT(record.tokens, testing::AllOf(SizeIs(7), Each(i++)));
    EXPECT_TRUE(std::ranges::any_of(record.events, &Event::shares_step));
  }
  EXPECT_GT(std::ranges::find(order, 19) - order.begin(), 20);
}

TEST_P(Sampled, AGuidedRequestWaitsForItsMaskAndHoldsUpNoOther) {
  start();
  const RequestId guided = submit(random_tokens(5), {.max_tokens = 3}, mask_of({9}));
  submit(random_tokens(5), {.max_tokens = 8});
  for (const int32_t token : {66, 0}) {
    run_until_idle();
    EXPECT_THAT(records_[1].tokens, SizeIs(8));
    engine_->allow(guided, {mask_of({token})});
  }
  EXPECT_THAT(finish()[guided].tokens, ElementsAre(9, 66, 0));
}

// A row that misses its draw takes the same step again, so nothing may depend on when its masks come.
TEST_P(Sampled, LateMasksChangeNoLogit) {
  start();
  const TokenMask mask = mask_of({3, 17, 40, 41, 66});
  for (const uint32_t lateness : {0, 1, 3}) {
    random_.seed(lateness);
    for (int i = 0; i < 2; ++i)
      submit(random_tokens(50), {.max_tokens = 40, .temperature = 3, .logprobs = 20}, mask);
    const RequestId clock = submit(random_tokens(4), {.max_tokens = 200});
    std::map<RequestId, uint32_t> due;  // in how many of the clock's tokens
    on_event_ = [&](const Event& event) {
      if (event.id != clock) due[event.id] = random_() % (lateness + 1);
      for (auto& [id, left] : due) {
        if (event.id == clock && left-- == 0) engine_->allow(id, {mask});
      }
    };
    run_until_idle();
    Loaded alone(device(), kSampledModel);
    for (const Record& record : std::span(records_).first(2)) {
      ASSERT_THAT(record.tokens, testing::AllOf(SizeIs(40), Each(testing::AnyOf(3, 17, 40, 41, 66))));
      std::vector<int32_t> fed = record.prompt;
      fed.insert(fed.end(), record.tokens.begin(), record.tokens.end() - 1);
      const std::vector<float> expected = alone.session.forced_logits(fed, record.prompt.size() - 1);
      const size_t vocab = model_->config().vocab;
      for (size_t i = 0; i < record.events.size(); ++i)
        expect_logprobs_near(record.events[i].logprobs, std::span(expected).subspan(i * vocab, vocab));
    }
    finish();
  }
}

TEST_P(Sampled, AMaskOutweighsMinTokensAndAnEmptyOneEndsItsRequest) {
  start();
  submit({1, 2}, {.max_tokens = 9, .stop_tokens = {5}, .min_tokens = 4}, mask_of({5}));
  const RequestId lost = submit({1, 2}, {.max_tokens = 9}, mask_of({7}));
  submit({3, 4}, {.max_tokens = 9});
  on_event_ = [&](const Event& event) {
    if (event.id == lost) engine_->allow(lost, {TokenMask{}});
  };
  const std::vector<Record> records = finish();
  EXPECT_THAT(records[0].tokens, ElementsAre(5));
  EXPECT_THAT(records[lost].events.back().error, HasSubstr("allows no token"));
  EXPECT_THAT(records[2].tokens, SizeIs(9));
}

// Their lengths lie on both sides of the rows that one step can score, and the pages hold only some at a
// time.
TEST_P(Sampled, PromptsAreScoredWhateverTheCacheHolds) {
  start(1);
  const std::vector<int32_t> text = random_tokens(300);
  Loaded alone(device(), kSampledModel);
  const std::vector<float> logits = alone.session.forced_logits(text, 0);
  const size_t vocab = model_->config().vocab;

  submit(text, {.max_tokens = 80});
  for (const uint32_t length : {1, 2, 3, 64, 256, 257, 258, 300}) {
    for (const uint32_t tokens : {0, 2})
      submit({text.begin(), text.begin() + length}, {.max_tokens = tokens, .prompt_logprobs = 1});
  }
  const std::vector<Record> records = finish();
  for (const Record& record : std::span(records).subspan(1)) {
    EXPECT_THAT(record.tokens, SizeIs(*record.options.max_tokens));
    const std::vector<std::vector<Logprob>>& scores = record.events.at(0).prompt_logprobs;
    ASSERT_THAT(scores, SizeIs(record.prompt.size()));
    for (size_t i = 1; i < scores.size(); ++i) {
      ASSERT_THAT(scores[i], SizeIs(2));
      ASSERT_EQ(scores[i][0].token, text[i]);
      expect_logprobs_near(scores[i], std::span(logits).subspan((i - 1) * vocab, vocab));
      ASSERT_EQ(scores[i][0].rank == 1, scores[i][1].token == text[i]);
    }
  }
}

TEST_P(Sampled, ALongScoredPromptHoldsUpNoOtherAndIsScoredOnceForAllItsChoices) {
  start();
  const std::vector<int32_t> text = random_tokens(500);
  for (int choice = 0; choice < 3; ++choice) submit(text, {.max_tokens = 2, .prompt_logprobs = 1});
  submit(random_tokens(20), {.max_tokens = 1});
  submit(random_tokens(20), {.max_tokens = 1, .prompt_logprobs = 1});
  std::vector<RequestId> order;
  on_event_ = [&](const Event& event) { order.push_back(event.id); };
  const std::vector<Record> records = finish();
  EXPECT_THAT(std::span(order).first(3), ElementsAre(3, 4, 0));
  for (const Record& record : std::span(records).subspan(1, 2)) {
    EXPECT_EQ(record.events.at(0).cached_tokens, 499);
    ASSERT_THAT(record.events[0].prompt_logprobs, SizeIs(500));
    EXPECT_EQ(record.events[0].prompt_logprobs[499][0].value,
              records[0].events[0].prompt_logprobs[499][0].value);
  }
}

TEST_P(Sampled, ANanFailsOnlyThePromptThatIsScoredWithIt) {
  start(4, config_of(kSampledModel), poisoned_weights(config_of(kSampledModel)));
  std::vector<int32_t> prompt(40, 1);
  submit(prompt, {.max_tokens = 0, .prompt_logprobs = 0});
  prompt[20] = kPoisoned;
  submit(prompt, {.max_tokens = 0, .prompt_logprobs = 0});
  const std::vector<Record> records = finish();
  EXPECT_THAT(records[0].events.at(0).prompt_logprobs, SizeIs(40));
  EXPECT_THAT(records[1].events.at(0).error, HasSubstr("not finite"));
}

}  // namespace
}  // namespace headrace::llm
