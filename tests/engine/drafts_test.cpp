// Speculative decoding: the drafter, the choice of a round, and answers against the same ones without drafts.
#include <fstream>
#include <set>

#include "compiler/compile.h"
#include "engine/engine.h"
#include "models/delta_net.h"
#include "models/drafters/draft_model.h"
#include "support/adapters.h"
#include "support/devices.h"
#include "support/draw_tally.h"
#include "support/exact.h"
#include "support/loaded.h"

namespace headrace::llm {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pointee;
using testing::SizeIs;
using Tokens = std::vector<int32_t>;

TEST(Lookups, ContinueTheLongestMatchAndOfEqualOnesTheLatest) {
  EXPECT_THAT(Lookup().propose(Tokens{1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3}, 2), ElementsAre(4, 5));
  EXPECT_THAT(Lookup().propose(Tokens{1, 2, 3, 1, 2, 4, 5, 1, 2}, 2), ElementsAre(4, 5));
  EXPECT_THAT(Lookup().propose(Tokens{7, 1, 2, 1, 2}, 5), ElementsAre(1, 2, 1, 2, 1));
  EXPECT_THAT(Lookup().propose(Tokens{1, 2, 3, 2}, 5), IsEmpty());
}

/// The chances of the drafts after an output of 400 tokens.
std::vector<double> chances_after(const std::function<int32_t(uint64_t)>& token_at) {
  Lookup drafter;
  Tokens tokens;
  while (tokens.size() < 400) {
    tokens.push_back(token_at(tokens.size()));
    drafter.follow(tokens);
  }
  return drafter.chances(kMostDrafts);
}

/// As the cost model has it for Llama-3.1-8B on an H200.
uint32_t span_for(Offer offer, uint32_t longest = 128) {
  static const Config config = parse_config(
      R"({"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256})",
      "8B");
  static const StepTimes times(config, Machine::hopper(), Costs::h200());
  const auto sequences = static_cast<uint32_t>(offer.chances.size());
  offer.most_span = std::min(offer.most_span, kMostRoundRows / sequences);
  return choose_span(offer, [&](uint32_t span) { return times.ns(sequences, span, longest); });
}

TEST(Rounds, FollowTheAcceptanceTheLoadAndTheContext) {
  const std::vector<double> quoting = chances_after([](uint64_t i) { return static_cast<int32_t>(i % 300); }),
                            babbling =
                                chances_after([](uint64_t i) { return static_cast<int32_t>(mix(i) % 9); });
  ASSERT_THAT(babbling, SizeIs(kMostDrafts));
  EXPECT_EQ(span_for({.chances = {quoting}, .cancels = true}), 16);
  EXPECT_EQ(span_for({.chances = {babbling}, .cancels = true}), 1);
  EXPECT_EQ(span_for({{{}, quoting}}), 16);

  const std::vector<double> middling{0.45, 0.2, 0.1, 0.03, 0.01, 0.01, 0.01, 0.01, 0.01};
  EXPECT_EQ(span_for({.chances = {middling}, .cancels = true}), 1);
  EXPECT_EQ(span_for({{middling}}), 4);
  EXPECT_EQ(span_for({{middling}}, 100'000), 4);  // its rows share the pages
  EXPECT_EQ(span_for({std::vector(64, quoting)}), 1);
  std::vector<std::vector<double>> busy(8);
  busy[0] = middling;
  EXPECT_EQ(span_for({busy}), 1);
}

TEST(Rounds, ADrafterOfBlocksPaysForTheWholeContext) {
  const TempFolder folder;
  std::ofstream(folder.path() / "config.json") << replaced(config_of("qwen3_long"), "{", R"({
      "architectures": ["DFlashDraftModel"], "block_size": 4, "num_target_layers": 2,
      "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0]},)");
  Config config = parse_config(config_of("qwen3_long"), "target");
  config.drafter = chosen_drafter({}, config, {.draft = folder.path()});
  const StepTimes times(config, Machine::hopper(), Costs::h200());
  constexpr uint32_t kDrafts = 3, kMoreTiles = 1000;
  const double drafting = config.layers * kMoreTiles * Costs::h200().of("attention")[2];
  const double more = times.ns(1, kDrafts + 1, 4096 + 32 * kMoreTiles) - times.ns(1, kDrafts + 1, 4096);
  EXPECT_THAT(more, testing::AllOf(testing::Gt(drafting), testing::Lt(1.2 * drafting)));
}

TEST(Rounds, ADrafterOfBlocksCostsTheTargetNoSlot) {
  const std::string target = R"({"model_type": "qwen3", "intermediate_size": 12288, "num_key_value_heads": 8,
      "num_hidden_layers": 3, "vocab_size": 32000})";
  const TempFolder folder;
  std::ofstream(folder.path() / "config.json") << replaced(target, "{", R"({
      "architectures": ["DFlashDraftModel"], "block_size": 8, "num_target_layers": 3,
      "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0]},)");
  Config config = parse_config(target, "target");
  const auto slots = [&] {
    const Graph round = step_graph(config, capacity_for(config, 256, {}), {.span = 8});
    return compile(round, Machine::hopper(), {.costs = Costs::h200(), .refine = false}).slots;
  };
  const uint32_t alone = slots();
  config.drafter = chosen_drafter({}, config, {.draft = folder.path()});
  EXPECT_EQ(slots(), alone);
}

TEST(Rounds, ADraftModelThatDidBadlyIsTriedAgain) {
  DeviceDrafter drafter;
  EXPECT_GE(span_for({{drafter.chances(7)}}), 4);
  for (int round = 0; round < 200; ++round) {
    drafter.expect(Tokens{1, 2, 3});
    drafter.follow(Tokens{round % 2 == 0 ? 1 : 0});
    if (round % 2 == 0) drafter.follow(Tokens{0});
  }
  EXPECT_THAT(drafter.chances(2), ElementsAre(testing::DoubleNear(0.5, 0.05), testing::Le(0.05)));
  for (int step = 0; step < 256; ++step) drafter.follow(Tokens{0});
  EXPECT_GT(drafter.chances(2)[1], 0.25);
}

TEST(Rounds, OfQwen35CommitTheirStatesInAFiftiethOfAStep) {
  const Config config =
      parse_config(R"({"model_type": "qwen3_5_text", "hidden_size": 5120, "num_hidden_layers": 64,
      "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48})",
                   "27B");
  const Capacity capacity = capacity_for(config, 4096, {});
  const CompileOptions options{.costs = Costs::h200(), .refine = false};
  const Graph commit = commit_graph(config, capacity, {.span = 4});
  EXPECT_NO_THROW(compile(commit, Machine::hopper(), options));
  EXPECT_LT(50 * predict(commit, Machine::hopper(), options),
            predict(step_graph(config, capacity, {}), Machine::hopper(), options));
}

TEST(Guides, AnswerForAsLongAsTheTokensFollowTheirDrafts) {
  GuideMasks masks(1, {1});
  EXPECT_EQ(masks.ask(Tokens{9}), std::nullopt);
  masks.expect(Tokens{9}, Tokens{4, 5, 6});
  EXPECT_EQ(masks.ask(Tokens{9}), Tokens({4, 5, 6}));
  EXPECT_THAT(masks.after(Tokens{9}), Pointee(TokenMask{1}));
  EXPECT_EQ(masks.ask(Tokens{9, 4}), std::nullopt);  // the first question is open

  masks.answer({{1}, {2}, {3}, {0}});
  EXPECT_THAT(masks.after(Tokens{9, 4}, Tokens{5}), Pointee(TokenMask{3}));
  EXPECT_EQ(masks.after(Tokens{9, 4}, Tokens{6}), nullptr);
  EXPECT_EQ(masks.after(Tokens{9, 4, 5}, Tokens{6}), nullptr);  // which allows no token
  EXPECT_EQ(masks.ask(Tokens{9, 4, 5}), std::nullopt);
  EXPECT_EQ(masks.ask(Tokens{9, 7}), Tokens());
}

/// Proposes what a function gives for each position, up to the first that is -1.
class Scripted final : public HostDrafter {
 public:
  using Script = std::function<int32_t(std::span<const int32_t> known, size_t position)>;

  explicit Scripted(Script script) : script_(std::move(script)) {}

  Tokens propose(std::span<const int32_t> tokens, uint32_t most) override {
    Tokens drafts(most);
    for (size_t i = 0; i < most; ++i) drafts[i] = script_(tokens, tokens.size() + i);
    drafts.erase(std::ranges::find(drafts, -1), drafts.end());
    return drafts;
  }

 private:
  Script script_;
};

class Drafts : public DeviceTest {
 protected:
  static constexpr int32_t kVocab = 67;
  static constexpr size_t kPrompt = 50;  // so that answers cross into a second page
  inline static const std::string kName = "llama_long";

  struct Answer {
    Tokens tokens;  // with the prompt
    std::vector<Event> events;

    size_t accepted() const { return std::ranges::count_if(events, &Event::shares_step); }
  };

  void start(const TestTensors& tensors = hashed_weights(config_of(kName)),
             const LLMOptions& options = {.max_context = 256}) {
    engine_.reset();
    const TestCheckpoint folder(config_of(kName), tensors);
    model_.emplace(device(), folder.path(), options, Demand{.wanted_contexts = 8});
    const auto on_event = [this](const Event& event) {
      EXPECT_EQ(event.error, "");
      answers_.at(event.id).events.push_back(event);
      if (event.token) answers_[event.id].tokens.push_back(*event.token);
    };
    engine_.emplace(*model_, Engine::Callbacks{on_event, [] { return false; }}, 4);
  }

  /// Its first token is its number.
  Request request(int32_t number, GenerateOptions options, std::shared_ptr<const Adapter> adapter = {}) {
    Tokens prompt(kPrompt, number);
    for (size_t i = 1; i < kPrompt; ++i)
      prompt[i] = static_cast<int32_t>(mix(100 * static_cast<size_t>(number) + i) % kVocab);
    options.seed = options.seed.value_or(number);
    return {prompt, model_->resolve(options), std::move(adapter)};
  }

  std::vector<Answer> run(const std::vector<Request>& requests, uint32_t fixed = 0,
                          const Scripted::Script& script = {}) {
    engine_->draft_with(script ? Drafting{[=] { return std::make_unique<Scripted>(script); }, fixed}
                               : Drafting{});
    for (const Request& own : requests) {
      answers_.push_back({own.prompt});
      engine_->submit({*model_, answers_.size() - 1, own});
    }
    for (iterations_ = 0; engine_->advance();) iterations_ += 1;
    EXPECT_EQ(model_->pages().free_pages(), model_->pages().fullest().size());
    return std::exchange(answers_, {});
  }

  /// Knows these answers, and is wrong at every multiple of `period`.
  static Scripted::Script knowing(const std::vector<Answer>& answers, size_t period = 6) {
    return [&answers, period](std::span<const int32_t> known, size_t position) {
      const Tokens& own = answers.at(known.front()).tokens;
      return (own[std::min(position, own.size() - 1)] + (position % period == 0 ? 1 : 0)) % kVocab;
    };
  }

  static void expect_exact_logits(const Answer& answer, size_t prompt, const ExactModel& exact) {
    const std::vector<float> expected =
        exact.logits(std::span(answer.tokens).first(answer.tokens.size() - 1), prompt - 1);
    for (size_t i = 0; i < answer.events.size(); ++i)
      EXPECT_LE(relative_error(answer.events[i].logits, std::span(expected).subspan(i * kVocab, kVocab)),
                2 * reference_of(kName).bf16_error)
          << i;
  }

  std::optional<Model> model_;
  std::optional<Engine> engine_;
  std::vector<Answer> answers_;
  size_t iterations_ = 0;  // of the latest run
};
HEADRACE_ON_EVERY_DEVICE(Drafts);

// The temperatures are high, so that the noise decides and near ties are rare.
TEST_P(Drafts, ASeedGivesTheSameAnswerWithThem) {
  start();
  const std::vector requests{request(0, {.max_tokens = 23, .temperature = 30, .logprobs = 2}),
                             request(1, {.max_tokens = 20, .temperature = 30}),
                             request(2, {.max_tokens = 23,
                                         .temperature = 1,
                                         .min_tokens = 8,
                                         .logit_bias = LogitBias{{9, 100}, {4, 50}},
                                         .stop_token_ids = Tokens{9}})};
  const std::vector<Answer> plain = run(requests);
  ASSERT_THAT(plain[2].events, SizeIs(9));
  for (const uint32_t fixed : {5, 15}) {
    std::vector<Answer> drafted = run(requests, fixed, knowing(plain));
    for (const Request& own : requests) drafted.push_back(run({own}, fixed, knowing(plain))[0]);
    for (size_t i = 0; i < drafted.size(); ++i) {
      const Answer &own = drafted[i], &expected = plain[i % plain.size()];
      ASSERT_EQ(own.tokens, expected.tokens) << i;
      EXPECT_GE(own.accepted(), own.events.size() / 2) << i;
      EXPECT_EQ(own.events.back().finish, expected.events.back().finish);
      for (size_t j = 0; j < own.events.size() && i % plain.size() == 0; ++j)
        EXPECT_NEAR(own.events[j].logprobs.at(0).value, expected.events[j].logprobs.at(0).value, 0.1);
    }
  }
}

TEST_P(Drafts, PenaltiesCountThoseBeforeEachPosition) {
  start();
  const std::vector requests{
      request(0, {.max_tokens = 30, .temperature = 0, .logits = true, .repetition_penalty = 1.5}),
      request(1, {.max_tokens = 30,
                  .temperature = 0,
                  .logits = true,
                  .presence_penalty = 0.5,
                  .frequency_penalty = 2,
                  .logit_bias = LogitBias{{3, 100}, {4, 99}, {5, 98}}})};
  // A round may take the other side of a near tie, after which the plain answer would be a poor draft.
  const std::vector<Answer> plain = run(requests), first = run(requests, 7, knowing(plain));
  const std::vector<Answer> drafted = run(requests, 7, knowing(first));
  for (size_t i = 0; i < requests.size(); ++i) {
    const GenerateOptions& settings = *requests[i].settings;
    EXPECT_GE(drafted[i].accepted(), 4);
    for (size_t j = 0; j < drafted[i].events.size(); ++j) {
      const std::span before = std::span(drafted[i].tokens).first(kPrompt + j);
      std::vector<float> logits = drafted[i].events[j].logits;
      for (const auto& [token, bias] : settings.logit_bias.value_or(LogitBias{})) logits[token] += bias;
      for (const int32_t token : std::set(before.begin(), before.end())) {
        const float factor = settings.repetition_penalty.value_or(1);
        const auto count = static_cast<float>(std::ranges::count(before.last(j), token));
        logits[token] *= logits[token] > 0 ? 1 / factor : factor;
        logits[token] -= count * settings.frequency_penalty.value_or(0) +
                         std::min(count, 1.0F) * settings.presence_penalty.value_or(0);
      }
      EXPECT_NEAR(logits[*drafted[i].events[j].token], std::ranges::max(logits), 1e-4) << i << ", " << j;
    }
  }
}

TEST_P(Drafts, RejectedOnesLeaveNothingInTheCache) {
  start();
  const TestAdapter folder(kName, 8);
  for (const auto& adapter : {{}, load_adapter(folder.path(), weights_of(model_->config()))}) {
    const Request first = request(0, {.max_tokens = 24, .temperature = 1, .logits = true}, adapter);
    const std::vector<Answer> plain = run({first});
    model_->pages().clear_prefix_cache();
    const Answer drafted = run({first}, 7, knowing(plain, 3))[0];
    const Answer next = run({{drafted.tokens, first.settings, adapter}})[0];
    EXPECT_GT(drafted.accepted(), 0);
    EXPECT_EQ(next.events.at(0).cached_tokens, drafted.tokens.size() - 1);
    const ExactModel exact = adapter ? ExactModel(kName, folder.merged) : ExactModel(kName);
    expect_exact_logits(drafted, kPrompt, exact);
    expect_exact_logits(next, drafted.tokens.size(), exact);
  }
}

TEST_P(Drafts, GoodOnesAreTakenUpAndBadOnesAreNot) {
  start();
  const std::vector requests{
      request(0, {.max_tokens = 100, .temperature = 0, .logit_bias = LogitBias{{5, 100}}})};
  const std::vector<Answer> plain = run(requests);
  const StepTimes times(model_->config(), device().machine(), model_->costs());
  const bool do_rounds_pay = choose_span({.chances = {std::vector(kMostDrafts, 0.8)}, .cancels = true},
                                         [&](uint32_t span) { return times.ns(1, span, kPrompt); }) > 1;
  const Answer good = run(requests, 0, knowing(plain, 1000))[0];
  EXPECT_EQ(good.tokens, plain[0].tokens);
  EXPECT_GE(good.accepted(), do_rounds_pay ? 40 : 0);
  EXPECT_EQ(run(requests, 0, knowing(plain, 2))[0].accepted(), 0);
}

// A run of queued decode steps is one iteration.
TEST_P(Drafts, DecodeStepsAreNotQueuedForAWhileAfterAQuotation) {
  start();
  const std::vector requests{
      request(0, {.max_tokens = 100, .temperature = 0, .logit_bias = LogitBias{{5, 100}}})};
  for (const size_t quoted : {2, 6}) {
    const auto script = [&](auto, size_t position) { return position <= kPrompt + quoted ? 5 : -1; };
    EXPECT_EQ(run(requests, 7, script)[0].accepted(), quoted);
    EXPECT_NEAR(iterations_, quoted == 2 ? 3 : 35, 1);
  }
}

// After the long prompt, the rows of a round attend together.
TEST_P(Drafts, OneThatGivesANanFailsNoRequest) {
  constexpr uint32_t kLong = 1990, kSpan = 16;
  for (const auto& [length, kv_cache] : {std::pair{3U, "bf16"}, {kLong, "bf16"}, {kLong, "fp8"}}) {
    if (length == kLong && GetParam() == "adversarial") return;  // it is slow
    SCOPED_TRACE(fmt::format("{} tokens, {}", length, kv_cache));
    start(poisoned_weights(config_of(kName)), {.max_context = 2048, .kv_cache = kv_cache});
    const SplitRule rule = split_rule(model_->config(), device().machine());
    ASSERT_EQ(round_splits(rule, model_->kv_groups(), 1, kSpan, length).together > 1, length == kLong);
    Request own =
        request(0, {.max_tokens = 12, .temperature = 5, .logit_bias = LogitBias{{kPoisoned, -100}}});
    own.prompt = Tokens(length, 0);
    const std::vector<Answer> plain = run({own});
    const Answer drafted = run({own}, kSpan - 1, [&](std::span<const int32_t> known, size_t position) {
      return position % 3 == 0 ? kPoisoned : knowing(plain, 10'000)(known, position);
    })[0];
    EXPECT_EQ(drafted.tokens, plain[0].tokens);
    EXPECT_GE(drafted.accepted(), 6);
  }
}

// The drafter always proposes one of three tokens. Favouring it, or barring it after a rejection, would show.
TEST_P(Drafts, ABadDrafterLeavesTheDistributionExact) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  start();
  constexpr float kTemperature = 2;
  std::vector<Request> requests;
  requests.reserve(6);
  for (int32_t i = 0; i < 6; ++i)
    requests.push_back(request(i, {.max_tokens = 150,
                                   .temperature = kTemperature,
                                   .logit_bias = LogitBias{{0, 100}, {1, 100}, {2, 100}}}));
  const ExactModel exact(kName);
  DrawTally tally;
  size_t accepted = 0;
  for (const Request& own : requests) {
    const Answer answer = run({own}, 3, [](auto, size_t) { return 1; })[0];
    accepted += answer.accepted();
    const std::vector<float> logits = exact.logits(answer.tokens, kPrompt - 1);
    for (size_t i = 0; i < answer.events.size(); ++i)
      tally.add(std::span(logits).subspan(i * kVocab, 3), kTemperature, *answer.events[i].token);
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LE(tally.worst_deviations(), 3.5);
}

}  // namespace
}  // namespace headrace::llm
