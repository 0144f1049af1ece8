// Prompts in chunks: how they are cut, and the accuracy gate at every edge.
#include <rapidcheck.h>

#include <algorithm>
#include <numeric>

#include "support/devices.h"
#include "support/loaded.h"

namespace headrace::llm {
namespace {

using testing::ElementsAre;

const ChunkRule kCardRule = chunk_rule(Costs::h100(), Machine::hopper());

TEST(Chunks, ACardPadsWhereACpuWouldRatherTakeMoreSteps) {
  const ChunkRule cpu = chunk_rule(Costs::cpu(), Machine::cpu(2));
  EXPECT_THAT(chunks_for(kCardRule, 16, 4096), ElementsAre(16));
  EXPECT_THAT(chunks_for(kCardRule, 33, 4096), ElementsAre(128));
  EXPECT_THAT(chunks_for(cpu, 33, 4096), ElementsAre(16, 16, 16));
  EXPECT_THAT(chunks_for(kCardRule, 1990, 4096), ElementsAre(2048));
  EXPECT_THAT(chunks_for(kCardRule, 4200, 8192), ElementsAre(2048, 2048, 128));
  EXPECT_THAT(chunks_for(cpu, 1150, 4096), ElementsAre(512, 512, 128));
  EXPECT_THAT(chunks_for(kCardRule, 0, 0), ElementsAre());
}

TEST(Chunks, CoverTheTokensAndKeepToTheRoom) {
  EXPECT_TRUE(rc::check([](uint16_t tokens, uint8_t spare, uint8_t free_rows, uint16_t most_rows) {
    const std::vector<uint32_t> chunks = chunks_for({1.0 * free_rows, most_rows}, tokens, tokens + spare);
    RC_PRE(tokens != 0);
    const uint32_t rows = std::accumulate(chunks.begin(), chunks.end(), 0U);
    RC_ASSERT(rows >= tokens && rows - chunks.back() < tokens);
    RC_ASSERT(rows <= uint32_t{tokens} + spare || chunks.back() == kChunkRows.front());
    RC_ASSERT(std::ranges::is_sorted(chunks, std::greater()));
    RC_ASSERT(chunks.front() <= std::max<uint32_t>(most_rows, kChunkRows.front()));
  }));
}

class Prefills : public DeviceTest {
 protected:
  void load(const std::string& name, uint32_t context = 0) {
    reference_ = reference_of(name);
    model_.emplace(device(), TestCheckpoint(config_of(name)).path(), LLMOptions{.max_context = context});
    prefill_.emplace(*model_, kCardRule);
    decode_.emplace(*model_, 1);
  }

  /// Of the sequence's next token, as a share of what the gate allows.
  double gate_share(Sequence& sequence) {
    const uint32_t position = sequence.length();
    const std::vector<float> logits =
        decode_->logits(std::array{Decode::Row{&sequence, reference_.tokens[position]}});
    return relative_error(logits, reference_.logits[position]) / (2 * reference_.bf16_error);
  }

  /// Reads the tokens up to each of `ends` in turn.
  double gate_share_after(const std::vector<uint32_t>& ends) {
    Sequence sequence(model_->pages());
    for (const uint32_t end : ends)
      prefill_->run(sequence, std::span(reference_.tokens).first(end).subspan(sequence.length()));
    return gate_share(sequence);
  }

  void expect_gate_around(const std::vector<uint32_t>& edges) {
    for (const uint32_t edge : edges) {
      if (GetParam() == "adversarial" && edge > 256) break;  // it is slow
      for (const uint32_t length : {edge - 1, edge, edge + 1})
        EXPECT_LE(gate_share_after({length}), 1) << length;
    }
  }

  Reference reference_;
  std::optional<Model> model_;
  std::optional<Prefill> prefill_;
  std::optional<Decode> decode_;
};
HEADRACE_ON_EVERY_DEVICE(Prefills);

// Pages are 32 or 64 positions, blocks of keys 64, and panels 128.
TEST_P(Prefills, NormedHeadsOf128PassAtEveryEdge) {
  load("qwen3_long");
  expect_gate_around({32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048});
}

TEST_P(Prefills, BiasesAndAWindowPassAtEveryEdge) {
  load("qwen2_long");
  expect_gate_around({32, 64, 128, 192, 256, 384, 512});
}

TEST_P(Prefills, AChunkMayStartAnywhereInAPage) {
  for (const std::string name : {"qwen3_long", "qwen2_long"}) {
    decode_.reset();
    prefill_.reset();
    load(name);
    for (const uint32_t start : {1, 31, 32, 33, 64, 65, 150})
      EXPECT_LE(gate_share_after({start, 225}), 1) << name << ", " << start;
  }
}

TEST_P(Prefills, TokenByTokenPassesAtTheSameEdges) {
  load("qwen2_long");
  Sequence sequence(model_->pages());
  while (sequence.length() < (GetParam() == "adversarial" ? 130 : reference_.tokens.size())) {
    const bool is_kept = !reference_.logits[sequence.length()].empty();
    const double share = gate_share(sequence);
    if (is_kept) {
      EXPECT_LE(share, 1) << sequence.length() - 1;
    }
  }
}

TEST_P(Prefills, TheEndOfTheContextLeavesNoRoomForPaddingRows) {
  load("qwen3_long", 162);
  EXPECT_LE(gate_share_after({161}), 1);
  EXPECT_THAT(prefill_->chunks(), ElementsAre(128, 16, 16, 16));
}

TEST_P(Prefills, PaddingRowsGiveTheirPagesBack) {
  load("qwen3_long");
  const size_t free_pages = model_->pages().free_pages();
  Sequence sequence(model_->pages());
  prefill_->run(sequence, std::span(reference_.tokens).first(40));
  ASSERT_THAT(prefill_->chunks(), ElementsAre(128));
  EXPECT_EQ(model_->pages().free_pages(), free_pages - 2);
}

TEST_P(Prefills, WorkingMemoryDoesNotGrowWithThePrompt) {
  load("qwen3_long");
  Prefill prefill(*model_, ChunkRule{.free_rows = 128, .most_rows = 128});
  const auto bytes_after = [&](uint32_t length) {
    Sequence sequence(model_->pages());
    prefill.run(sequence, std::span(reference_.tokens).first(length));
    return device().allocated_bytes();
  };
  const uint64_t bytes = bytes_after(128);
  EXPECT_EQ(bytes_after(384), bytes);
}

}  // namespace
}  // namespace headrace::llm
