// Where a request's settings come from.
#include <gmock/gmock.h>

#include <cmath>

#include "checkpoint/generation_config.h"

namespace headrace::llm {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr uint32_t kSmallVocab = 10;

GenerationConfig generation_with(const std::string& text, const std::string& overrides = "{}") {
  return parse_generation_config(Json::parse(R"({"eos_token_id": 5})", "config.json"),
                                 Json::parse(text, "generation_config.json"),
                                 Json::parse(overrides, "overrides"), kSmallVocab);
}

GenerateOptions resolved(const std::string& text, const GenerateOptions& options = {},
                         const GenerateOptions& fallbacks = {}) {
  return *resolve(generation_with(text), kSmallVocab, options, fallbacks);
}

TEST(Settings, EndTokensComeFromBothFilesAndTheCaller) {
  const std::string file = R"({"eos_token_id": [6, -1, 7, 10]})";
  EXPECT_THAT(resolved(file, {.stop_tokens = {1}, .stop_token_ids = {{2}}}).stop_tokens,
              testing::UnorderedElementsAre(1, 2, 5, 6, 7));
  EXPECT_THAT(resolved(file, {.stop_tokens = {1}, .ignore_eos = true, .stop_token_ids = {{2}}}).stop_tokens,
              ElementsAre(2));
  EXPECT_THAT([] { generation_with(R"({"eos_token_id": "</s>"})"); },
              ThrowsMessage<InputError>(HasSubstr("eos_token_id")));
}

TEST(Settings, TheCallerOverridesEachByItself) {
  const auto chosen = [](const GenerateOptions& options) {
    const GenerateOptions settings = resolved(
        R"({"do_sample": true, "temperature": 0.5, "top_k": 20, "max_new_tokens": 7, "suppress_tokens": [3]})",
        options);
    return std::tuple(settings.temperature, settings.top_k, settings.max_tokens, settings.suppress_tokens);
  };
  EXPECT_EQ(chosen({}), std::tuple(0.5F, 20U, 7U, TokenIds{3}));
  EXPECT_EQ(chosen({.top_k = 0, .suppress_tokens = TokenIds{}}), std::tuple(0.5F, 0U, 7U, TokenIds{}));
  EXPECT_EQ(chosen({.max_tokens = 9, .temperature = 2}), std::tuple(2.0F, 20U, 9U, TokenIds{3}));
}

TEST(Settings, WithoutDoSampleItIsGreedyUntilTheCallerAsksAndNoFilterIsHidden) {
  const std::string file = R"({"temperature": 0.5})";
  EXPECT_EQ(resolved(file).temperature, 0);
  EXPECT_EQ(resolved(file, {.top_k = 0}).temperature, 0);
  EXPECT_EQ(resolved(file, {.top_p = 0.5F}).temperature, 0.5F);
  EXPECT_FALSE(sample_settings_of(resolved(file, {.temperature = 1})).has_top_k());
}

TEST(Settings, AnInterfacesDefaultsYieldToWhatTheFileStates) {
  const auto chosen = [](const char* file) {
    const GenerateOptions settings = resolved(file, {}, {.max_tokens = 16, .temperature = 1});
    return std::tuple(settings.temperature, settings.max_tokens);
  };
  EXPECT_EQ(chosen("{}"), std::tuple(1.0F, 16U));
  EXPECT_EQ(chosen(R"({"temperature": 0.5, "max_new_tokens": 99})"), std::tuple(0.5F, 99U));
  EXPECT_EQ(chosen(R"({"do_sample": false, "max_length": 99})"), std::tuple(0.0F, std::nullopt));
}

TEST(Settings, OneThatIsNotBuiltIsRefusedUnlessItIsOffOrOverridden) {
  const auto require_supported = [](const char* file, const char* overrides = "{}") {
    generation_with(file, overrides).require_supported(/*has_tokenizer=*/true);
  };
  require_supported(R"({"typical_p": 1.0, "no_repeat_ngram_size": 0, "bad_words_ids": null})");
  require_supported(R"({"typical_p": 0.5, "num_beams": 4})", R"({"typical_p": null, "num_beams": 1})");
  EXPECT_THAT([&] { require_supported(R"({"forced_eos_token_id": 0})"); },
              ThrowsMessage<InputError>(HasSubstr("generation_config.json: forced_eos_token_id is 0")));
  EXPECT_THAT([&] { require_supported("{}", R"({"temprature": 1})"); },
              ThrowsMessage<InputError>(HasSubstr("temprature")));
}

TEST(Settings, AFilterThatIsNotBuiltIsRefusedOnlyIfItWouldApply) {
  for (const std::string key : {"typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"}) {
    const auto names_the_key = ThrowsMessage<InputError>(HasSubstr(key + " is 0.5"));
    const auto file_with = [&](const char* members) { return "{\"" + key + "\": 0.5" + members + "}"; };
    for (const std::string& greedy : {file_with(""), file_with(R"(, "do_sample": false)")}) {
      generation_with(greedy).require_supported(/*has_tokenizer=*/true);
      EXPECT_EQ(resolved(greedy).temperature, 0);
      EXPECT_THAT([&] { resolved(greedy, {.temperature = 1}); }, names_the_key);
      EXPECT_THAT([&] { resolved(greedy, {.top_k = 5}); }, names_the_key);
    }
    const GenerationConfig sampling = generation_with(file_with(R"(, "do_sample": true)"));
    EXPECT_THAT([&] { sampling.require_supported(/*has_tokenizer=*/true); }, names_the_key);
  }
}

TEST(Settings, ALimitOfMinusOneIsNoLimit) {
  const std::string file = R"({"max_new_tokens": -1, "max_length": -1})";
  EXPECT_EQ(generation_with(file).max_length, std::nullopt);
  EXPECT_EQ(resolved(file).max_tokens, std::nullopt);
  EXPECT_EQ(resolved(file, {}, {.max_tokens = 16}).max_tokens, 16U);
}

TEST(Settings, OneOutOfRangeIsRefusedByName) {
  for (const auto& bad : std::vector<std::pair<GenerateOptions, const char*>>{
           {{.temperature = NAN}, "temperature"},
           {{.min_p = 2}, "min_p"},
           {{.max_tokens = 3, .min_tokens = 4}, "min_tokens"},
           {{.logit_bias = {{{1, 101}}}}, "logit_bias"},
           {{.stop_token_ids = {{kSmallVocab}}}, "stop_token_ids"}})
    EXPECT_THAT([&] { resolved("{}", bad.first); }, ThrowsMessage<InputError>(HasSubstr(bad.second)));
  EXPECT_EQ(resolved("{}", {.repetition_penalty = 0.01F}).repetition_penalty, 0.01F);
}

}  // namespace
}  // namespace headrace::llm
