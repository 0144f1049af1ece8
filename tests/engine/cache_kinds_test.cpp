// Windowed and recurrent layers in an engine that is short of memory, each request against the same one
// alone.
#include <numeric>
#include <random>

#include "engine/engine.h"
#include "ops/delta_rule/op.h"
#include "support/devices.h"
#include "support/draw_tally.h"
#include "support/loaded.h"
#include "support/noise_drafter.h"

namespace headrace::llm {
namespace {

using testing::SizeIs;
using Tokens = std::vector<int32_t>;

constexpr uint32_t kSoakVocab = 67;

std::string config_with(std::string_view members) {
  return fmt::format(
      R"({{"vocab_size": 67, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
                          "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192,
                          "eos_token_id": null, {}}})",
      members);
}

const std::string kOnlyWindows =
    config_with(R"("model_type": "mistral", "head_dim": 128, "sliding_window": 40)");
const std::string kSomeWindows =
    config_with(R"("model_type": "qwen2", "sliding_window": 40, "use_sliding_window": true,
                                                "layer_types": ["sliding_attention", "full_attention"])");

const std::string kTwoHeadSizes =
    config_with(R"("model_type": "gemma4_text", "sliding_window": 40, "head_dim": 256,
    "global_head_dim": 512, "hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"])");
const std::string kHybrid =
    config_with(R"("model_type": "qwen3_5_text", "head_dim": 128, "linear_num_key_heads": 1,
    "linear_num_value_heads": 1, "layer_types": ["linear_attention", "full_attention"])");

/// With random weights, Gemma 4's unscaled scores would magnify every rounding, and a recurrent layer would
/// add little and forget it at once.
void temper(const Bindings& weights) {
  for (const auto& [name, buffer] : weights) {
    if (name.ends_with("q_norm")) buffer->fill_random(0, 1.0F / 16, 0);
    if (name != "delta_parameters") continue;
    const std::vector<float> taps(3 * ops::kDeltaHead * ops::kDeltaTaps, 0.5F), ones(ops::kDeltaHead, 1);
    const std::vector<float> words =
        ops::DeltaParameters{taps, ones, std::array{-5.0F}, std::array{0.0F}}.by_heads();
    buffer->write(0, std::as_bytes(std::span(words)));
  }
}

class CacheKinds : public DeviceTest {
 protected:
  struct Record {
    Tokens prompt, tokens;
    std::vector<Event> events;
    bool is_guided = false;
  };

  void start(const std::string& config, uint32_t context, uint32_t contexts,
             const std::string& kv_cache = "bf16", bool has_draft_model = false) {
    engine_.reset();
    records_.clear();
    drafts_ = false;
    const TestCheckpoint folder(config, {});
    const LLMOptions options{.max_context = context, .random_weights = true, .kv_cache = kv_cache};
    model_.emplace(device(), folder.path(), options, Demand{.wanted_contexts = contexts});
    if (has_draft_model) add_noise_drafter(*model_);
    alone_.emplace(device(), folder, options);
    for (const Model* model : {&*model_, &alone_->model}) temper(model->buffers());
    const auto on_event = [this](const Event& event) {
      Record& record = records_.at(event.id);
      EXPECT_TRUE(event.error.empty() || event.id == failing_) << event.error;
      EXPECT_TRUE(!record.is_guided || !event.token ||
                  allows(mask_after(history_of(event.id).back()), *event.token));
      if (event.token) record.tokens.push_back(*event.token);
      if (event.token || event.is_last()) record.events.push_back(event);
      if (event.wants_masks) answer(event.id, *event.wants_masks);
    };
    engine_.emplace(*model_, Engine::Callbacks{on_event, [this] { return give_some_masks(); }}, 8);
  }

  Tokens random_tokens(size_t count, Tokens start = {}) {
    std::generate_n(std::back_inserter(start), count,
                    [&] { return static_cast<int32_t>(random_() % kSoakVocab); });
    return start;
  }

  RequestId submit(const Tokens& prompt, GenerateOptions options, bool is_guided = false) {
    const RequestId id = records_.size();
    records_.push_back({.prompt = prompt, .is_guided = is_guided});
    options.seed = id;
    engine_->submit({*model_,
                     id,
                     {prompt,
                      model_->resolve(options),
                      {},
                      is_guided ? std::optional(mask_after(prompt.back())) : std::nullopt}});
    return id;
  }

  /// The guide bars another quarter of the tokens after each, but never 0 or 1.
  static TokenMask mask_after(int32_t token) {
    TokenMask mask(kSoakVocab / 8, static_cast<uint8_t>(~(0b1100 << token % 3 * 2)));
    return mask;
  }
  static bool allows(const TokenMask& mask, int32_t token) {
    return token / 8 < std::ssize(mask) && (mask[token / 8] >> token % 8 & 1) != 0;
  }

  /// It answers some questions at once, and owes the rest.
  void answer(RequestId id, const Tokens& drafts) {
    std::vector<TokenMask> masks{mask_after(history_of(id).back())};
    for (size_t i = 0; i < drafts.size() && allows(masks.back(), drafts[i]); ++i)
      masks.push_back(mask_after(drafts[i]));
    if (drafts_ && random_() % 8 != 0) return engine_->allow(id, std::move(masks));
    owed_masks_.emplace_back(id, std::move(masks));
  }

  /// Rounds have this many drafts, which lookup finds. Some requests then write only two tokens, so that many
  /// are accepted and many are not.
  void draft(uint32_t count) {
    drafts_ = true;
    engine_->draft_with(drafting_of({.draft_tokens = count}, model_->config()));
  }
  std::optional<LogitBias> two_tokens() const {
    return drafts_ ? std::optional(LogitBias{{0, 100}, {1, 100}}) : std::nullopt;
  }
  size_t accepted(bool is_guided) const {
    size_t sum = 0;
    for (const Record& own : records_)
      sum += own.is_guided == is_guided ? std::ranges::count_if(own.events, &Event::shares_step) : 0;
    return sum;
  }

  /// Most masks come in time. Returns whether the engine should yield.
  bool give_some_masks() {
    std::erase_if(owed_masks_, [&](const auto& owed) {
      if (random_() % 3 == 0) return false;
      engine_->allow(owed.first, owed.second);
      return true;
    });
    return random_() % 16 == 0;
  }

  void finish() {
    while (engine_->advance() || !owed_masks_.empty() || engine_->has_masks()) give_some_masks();
    EXPECT_EQ(engine_->load().running + engine_->load().waiting, 0);
    for (const CacheKind kind : kCacheKinds)
      EXPECT_EQ(model_->pages()[kind].free_pages(), model_->pages()[kind].size());
  }

  /// The prompt and the answer of a request, without their last few tokens.
  Tokens history_of(RequestId id, size_t less = 0) const {
    Tokens tokens = records_[id].prompt;
    tokens.insert(tokens.end(), records_[id].tokens.begin(), records_[id].tokens.end());
    tokens.resize(tokens.size() - std::min(less, tokens.size()));
    return tokens;
  }

  uint32_t cached_of(const Tokens& prompt, uint32_t tokens = 2) {
    const RequestId id =
        submit(prompt, {.max_tokens = tokens, .temperature = 1, .logit_bias = two_tokens(), .logprobs = 20});
    finish();
    return records_[id].events.at(0).cached_tokens;
  }

  /// A request without log-probabilities is greedy, so that its tokens show its logits.
  void expect_each_as_alone(RequestId first = 0) {
    for (RequestId id = first; id < records_.size(); ++id) {
      const Record& record = records_[id];
      if (record.tokens.empty()) continue;
      const std::vector<float> logits =
          alone_->session.forced_logits(history_of(id, 1), record.prompt.size() - 1);
      for (size_t i = 0; i < record.tokens.size(); ++i)
        ASSERT_LE(error_of(record.events[i], std::span(logits).subspan(i * kSoakVocab, kSoakVocab)),
                  most_error())
            << "token " << i << " of request " << id;
    }
  }

  /// As a share of the logits' root mean square.
  static double error_of(const Event& event, std::span<const float> logits) {
    const float largest = std::ranges::max(logits);
    double sum = 0, error = event.logprobs.empty() ? largest - logits[*event.token] : 0;
    for (const float logit : logits) sum += std::exp(logit - largest);
    for (const Logprob& own : event.logprobs)
      error = std::max(error, std::abs(own.value - (logits[own.token] - largest - std::log(sum))));
    return error /
           std::sqrt(std::inner_product(logits.begin(), logits.end(), logits.begin(), 0.0) / kSoakVocab);
  }

  /// Requests of every kind come and go, and many go on from the tokens of an earlier one.
  void soak(size_t requests) {
    while (records_.size() < requests) {
      Tokens start = records_.empty() ? Tokens{} : history_of(random_() % records_.size(), random_() % 40);
      if (start.size() > 250 || random_() % 4 == 0) start.clear();
      GenerateOptions options{.max_tokens = 1 + random_() % 60};
      if (random_() % 2 == 0) options.stop_tokens = random_tokens(6);
      const bool is_greedy = random_() % 3 != 0;
      options.temperature = is_greedy ? 0 : 1;
      if (!is_greedy) options.logprobs = 20;
      if (!is_greedy && drafts_ && random_() % 4 != 0) options.logit_bias = two_tokens();
      if (random_() % 8 == 0) options.prompt_logprobs = 0;
      submit(random_tokens(1 + random_() % 180, start), options, !is_greedy && random_() % 2 == 0);
      engine_->cancel(random_() % (6 * records_.size()));
      if (random_() % 16 == 0) engine_->preempt_all();
      for (size_t turns = random_() % 3; turns > 0; --turns) engine_->advance();
    }
    finish();
    expect_each_as_alone();
  }

  /// Two runs that differ in a last bit of bf16 may round a key to different values of E4M3. A wrong page or
  /// state gives errors of over 1.
  double most_error() const { return model_->config().kv_cache == DType::kFp8 ? 0.25 : 0.08; }

  std::optional<Model> model_;
  std::optional<Loaded> alone_;
  std::optional<Engine> engine_;
  std::vector<Record> records_;
  MaskQueue::Masks owed_masks_;
  bool drafts_ = false;
  std::optional<RequestId> failing_;
  std::mt19937 random_{1};
};
HEADRACE_ON_EVERY_DEVICE(CacheKinds);

TEST_P(CacheKinds, WindowedLayersSoak) {
  for (const std::string& config : {kOnlyWindows, kSomeWindows}) {
    start(config, 512, 2);
    soak(GetParam() == "adversarial" ? 4 : 30);
  }
}

TEST_P(CacheKinds, GroupsWithTheirOwnHeadsSoak) {
  start(kTwoHeadSizes, 512, 2);
  soak(GetParam() == "adversarial" ? 3 : 20);
}

TEST_P(CacheKinds, DraftsSoak) {
  for (const std::string& config : {kOnlyWindows, kTwoHeadSizes}) {
    start(config, 512, 2);
    draft(config == kOnlyWindows ? 3 : 9);
    soak(GetParam() == "adversarial" ? 3 : 20);
    EXPECT_TRUE(GetParam() == "adversarial" || accepted(false) > 0);
  }
}

TEST_P(CacheKinds, RecurrentLayersWithDraftsSoak) {
  start(kHybrid, 512, 3);
  draft(3);
  soak(GetParam() == "adversarial" ? 4 : 60);
  if (GetParam() == "adversarial") return;
  EXPECT_GT(accepted(false), 20);
  EXPECT_GT(accepted(true), 20);
}

TEST_P(CacheKinds, RecurrentLayersWithADraftModelSoak) {
  start(kHybrid, 512, 3, "bf16", /*has_draft_model=*/true);
  draft(2);
  soak(GetParam() == "adversarial" ? 4 : 30);
  EXPECT_TRUE(GetParam() == "adversarial" || accepted(true) > 0);
}

// The temperature is high, so that most drafts are right. Nothing needs a sampler, so the rounds are queued.
TEST_P(CacheKinds, AHybridsQueuedRoundsLeaveItsStateOrASnapshot) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  start(kHybrid, 512, 8, "bf16", /*has_draft_model=*/true);
  engine_->draft_with(drafting_of({.draft_tokens = 4}, model_->config()));
  constexpr uint32_t kRequests = 6;
  for (uint32_t i = 0; i < kRequests; ++i) {
    submit(random_tokens(5 + i), {.max_tokens = 150 + 7 * i,
                                  .temperature = 2,
                                  .stop_tokens = i % 2 == 0 ? Tokens{} : Tokens{static_cast<int32_t>(i)}});
  }
  submit(random_tokens(125), {.max_tokens = 99, .temperature = 30, .stop_tokens = {1, 2, 3, 4}});
  finish();
  EXPECT_GT(accepted(false), 100);
  EXPECT_EQ(engine_->load().preemptions, 0);
  for (RequestId id = 0; id <= kRequests; ++id) {
    const Tokens history = history_of(id);
    const uint32_t cached = cached_of(random_tokens(3, history)), all = history.size() - 1;
    // As with decode steps that were queued past an end token.
    const bool may_be_past = records_[id].events.back().finish == FinishReason::kStop;
    EXPECT_GE(cached, may_be_past ? all / 128 * 128 : all) << id;
  }
  expect_each_as_alone(kRequests + 1);
}

// Lookup is often wrong. Favouring its draft, or barring it after a rejection, would show.
TEST_P(CacheKinds, ABadDrafterLeavesAHybridsDistributionExactUnderAGuideToo) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  start(kHybrid, 512, 4);
  draft(3);
  constexpr float kTemperature = 0.5;
  for (const bool is_guided : {false, true}) {
    // With the guide, token 2 may not follow token 0.
    const LogitBias bias{{0, 100}, {1, 100}, {2, 100}};
    const RequestId first = records_.size();
    for (int i = 0; i < 4; ++i)
      submit(random_tokens(4), {.max_tokens = 200, .temperature = kTemperature, .logit_bias = bias},
             is_guided);
    finish();
    EXPECT_GT(accepted(is_guided), 100);
    DrawTally tally;
    for (RequestId id = first; id < records_.size(); ++id) {
      const Tokens history = history_of(id);
      const std::vector<float> logits = alone_->session.forced_logits(history_of(id, 1), 3);
      for (size_t i = 0; i + 4 < history.size(); ++i) {
        const size_t allowed = !is_guided || allows(mask_after(history[i + 3]), 2) ? 3 : 2;
        tally.add(std::span(logits).subspan(i * kSoakVocab, allowed), kTemperature, history[i + 4]);
      }
    }
    EXPECT_LE(tally.worst_deviations(), 3.5) << is_guided;
  }
}

TEST_P(CacheKinds, AHybridGoesFromDecodeStepsToRoundsWithItsState) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  start(kHybrid, 512, 3);
  engine_->draft_with(drafting_of({.draft_tokens = 7}, model_->config()));
  submit(random_tokens(5), {.max_tokens = 200, .temperature = 0});
  finish();
  EXPECT_GT(accepted(false), 0);
  EXPECT_EQ(engine_->load().preemptions, 0);
  EXPECT_EQ(cached_of(random_tokens(9, history_of(0))), 204);
  expect_each_as_alone();
}

TEST_P(CacheKinds, RecurrentLayersSoak) {
  start(kHybrid, 512, 3);
  soak(GetParam() == "adversarial" ? 4 : 60);
}

TEST_P(CacheKinds, AHybridGoesOnFromTheEndOfAnAnswerOrAPromptOrWhereTwoParted) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  for (const uint32_t drafts : {0, 5}) {
    start(kHybrid, 512, 4, "fp8");
    if (drafts != 0) draft(drafts);
    const Tokens system = random_tokens(100), prompt = random_tokens(100, system);
    EXPECT_EQ(cached_of(prompt, 30), 0);
    EXPECT_EQ(cached_of(random_tokens(9, history_of(0))), 229);
    EXPECT_EQ(cached_of(random_tokens(20, {prompt.begin(), prompt.end() - 4})), 192);
    EXPECT_EQ(cached_of(random_tokens(20, system)), 0);
    EXPECT_EQ(cached_of(random_tokens(20, system)), 100);

    const Tokens shared = random_tokens(300);
    for (int choice = 0; choice < 3; ++choice)
      submit(shared, {.max_tokens = 3, .temperature = 1, .logprobs = 20});
    finish();
    EXPECT_EQ(records_.back().events.at(0).cached_tokens, 256);
    expect_each_as_alone();
    EXPECT_EQ(accepted(false) > 0, drafts != 0);
  }
}

TEST_P(CacheKinds, ANanInOneRowSpoilsTheStateOfNoOther) {
  start(kHybrid, 512, 4);
  // The head has weights of its own, so only the row that is fed this token fails.
  const std::vector<uint16_t> nans(128, 0x7FC0);
  model_->buffers().at(tensors::kEmbedding)->write(kPoisoned, std::as_bytes(std::span(nans)));
  submit({1, 2, 3},
         {.max_tokens = 20, .temperature = 1, .logit_bias = LogitBias{{kPoisoned, -100}}, .logprobs = 20});
  failing_ = submit({4}, {.max_tokens = 20, .logit_bias = LogitBias{{kPoisoned, 100}}});
  finish();
  EXPECT_THAT(records_[*failing_].events.back().error, testing::HasSubstr("not finite"));
  EXPECT_THAT(records_[0].tokens, SizeIs(20));
  records_.pop_back();
  expect_each_as_alone();
}

TEST_P(CacheKinds, AChatLongerThanTheWindowedLayersRoomGoesOnFromItsLastPrompt) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  start(kSomeWindows, 8192, 1, "fp8");
  ASSERT_LT(model_->pages()[kWindowed].size() * model_->pages().page_rows(), 5000);
  const Tokens prompt = random_tokens(5000);
  EXPECT_EQ(cached_of(prompt, 60), 0);
  EXPECT_EQ(cached_of(random_tokens(9, {prompt.begin(), prompt.end() - 4})), 4996);
  EXPECT_EQ(cached_of(random_tokens(9, history_of(0))), 5059);
  expect_each_as_alone();
}

TEST_P(CacheKinds, AMixedStepIsQueuedBeforeTheTokensOfTheLastAreKnown) {
  if (GetParam() == "adversarial") GTEST_SKIP() << "it is slow";
  for (const std::optional<uint32_t> logprobs : {std::optional<uint32_t>(), {20}}) {
    start(kSomeWindows, 8192, 3);
    for (uint32_t i = 0; i < 4; ++i)
      submit(random_tokens(3), {.max_tokens = 3 + 4 * i, .temperature = 0, .logprobs = logprobs});
    for (uint32_t i = 0; i < 3; ++i)
      submit(random_tokens(on_gpu() ? 8000 : 700), {.max_tokens = 4, .temperature = 0});
    engine_->advance();
    EXPECT_THAT(records_[0].tokens, SizeIs(0));
    engine_->advance();
    EXPECT_THAT(records_[0].tokens, SizeIs(1));
    finish();
    expect_each_as_alone();
  }
}

}  // namespace
}  // namespace headrace::llm
