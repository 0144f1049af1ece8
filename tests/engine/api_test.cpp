// The entry points that open a device for themselves.
#include "compiler/compile.h"
#include "engine/inspect.h"
#include "headrace/llm.h"
#include "isa/text.h"
#include "support/checkpoints.h"

namespace headrace::llm {
namespace {

using testing::HasSubstr;

const LLMOptions kOnCpu{.device = "cpu", .threads = 1};

TEST(Llm, StreamsWhatItGenerates) {
  const TestCheckpoint checkpoint(config_of("llama2"));
  LLM first(checkpoint.path(), kOnCpu);
  const std::vector<int32_t> prompt{1, 2, 3};
  const Generation whole = first.generate(prompt, {.max_tokens = 5});

  LLM moved = std::move(first);
  std::vector<int32_t> streamed;
  moved.stream(prompt, {.max_tokens = 5}, [&](int32_t token) {
    streamed.push_back(token);
    return true;
  });
  EXPECT_EQ(whole.tokens.size(), 5);
  EXPECT_EQ(streamed, whole.tokens);
}

TEST(Llm, SaysWhatItLoaded) {
  const TestCheckpoint checkpoint(config_of("llama2"));
  const LLMInfo info = LLM(checkpoint.path(), kOnCpu).info();
  EXPECT_EQ(info.device, "cpu");
  EXPECT_EQ(info.vocab_size, 67);
  EXPECT_EQ(info.max_context, 2048);
  EXPECT_THAT(info.notices, testing::IsEmpty());
}

TEST(Llm, TakesTheCheckpointsSettingsAndRefusesThoseThatItCannotApply) {
  const TestCheckpoint checkpoint(config_of("llama2"));
  checkpoint.write("generation_config.json",
                   R"({"max_new_tokens": 5, "stop_strings": ["."], "num_beams": 2})");
  const auto load = [&](const char* overrides) {
    return LLM(checkpoint.path(), {.device = "cpu", .override_generation_config = overrides});
  };
  EXPECT_THAT([&] { load(""); }, testing::ThrowsMessage<InputError>(HasSubstr("num_beams is 2")));
  EXPECT_THAT([&] { load(R"({"num_beams": 1})"); },
              testing::ThrowsMessage<InputError>(HasSubstr("stop_strings")));
  const Generation answer = load(R"({"num_beams": 1, "stop_strings": null})")
                                .generate(std::array{1, 2}, {.ignore_eos = true, .logprobs = 2});
  EXPECT_THAT(answer.tokens, testing::SizeIs(5));
  EXPECT_THAT(answer.logprobs, testing::AllOf(testing::SizeIs(5), testing::Each(testing::SizeIs(3))));
}

TEST(Inspect, CompilesAnEightBillionModelFromItsConfig) {
  const Config config = parse_config(
      R"({"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256})",
      "8B");
  for (const uint32_t sms : {1, 2, 7, 78, 114, 132}) {
    const Program program = compile(example_graph(config, 1), Machine::hopper(sms));
    EXPECT_EQ(program.cores.size(), sms);
    EXPECT_TRUE(parse_program(to_text(program), "8B") == program);
  }
  EXPECT_THAT([&] { example_graph(config, 0); }, is_refused("batch is 0"));
}

TEST(Inspect, BenchCountsTheBytesThatAStepMustRead) {
  const TestCheckpoint checkpoint(config_of("qwen2_mixed"));
  uint64_t weights = 0;
  for (const auto& [name, tensor] : hashed_weights(config_of("qwen2_mixed")))
    weights += 2 * tensor.values.size();

  const DecodeBench bench = bench_decode(checkpoint.path(), kOnCpu, std::array{100U, 100U});
  // Positions 36 to 163 have 99.5 keys before them on average, and the two windowed layers see 19.
  const uint64_t cached = (199 + 2 * 2 * 19) * 256;
  EXPECT_EQ(bench.bytes_per_step, weights - (67 - 2) * 128 * 2 + cached);
  EXPECT_EQ(bench.weight_bytes, weights);
  EXPECT_GT(bench.allocated_bytes, bench.weight_bytes + bench.kv_bytes);
  EXPECT_GT(bench.ms_per_step, 0);
  EXPECT_THAT([&] { bench_decode(checkpoint.path(), kOnCpu, std::array{2048U}); },
              is_refused("2112", "2048"));
}

}  // namespace
}  // namespace headrace::llm
