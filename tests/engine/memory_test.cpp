#include <rapidcheck.h>

#include <set>

#include "engine/pages.h"
#include "models/capacity.h"
#include "support/checkpoints.h"

namespace headrace::llm {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;

/// Llama 3.1 8B has 14.96 GiB of weights, and 128 KiB of keys and values a token, in pages of 32.
Capacity plan(uint64_t free_bytes, const LLMOptions& options = {}, const Demand& demand = {},
              bool is_dedicated = false) {
  const Config config =
      parse_config(R"({"model_type": "llama", "intermediate_size": 14336, "vocab_size": 128256,
                                         "num_key_value_heads": 8, "max_position_embeddings": 131072})",
                   "8B");
  return plan_capacity(config, options, demand, {free_bytes, is_dedicated});
}

TEST(Capacity, DefaultsToTheModelsContextOrHalfOfWhatIsLeft) {
  EXPECT_EQ(plan(80 * kGiB).context, 131072);
  EXPECT_EQ(plan(80 * kGiB).pages, 131072 / 32 + 4);
  EXPECT_NEAR(plan(19 * kGiB).context, 16384 - 128, 200);
}

TEST(Capacity, FollowsTheOptions) {
  EXPECT_EQ(plan(80 * kGiB, {.kv_memory = kGiB}).context, 8192 - 128);
  EXPECT_NEAR(plan(19 * kGiB, {.kv_memory = 100 * kGiB}).context, 32768, 400);
  EXPECT_EQ(plan(80 * kGiB, {.max_context = 33}).context, 33);
  EXPECT_EQ(plan(80 * kGiB, {.max_context = 33}).pages, 2 + 4);
  EXPECT_EQ(plan(80 * kGiB, {}, {.sequences = 4, .length = 65}).pages, 4 * 3 + 4);
}

TEST(Capacity, HoldsMoreContextsIfTheMemoryIsThere) {
  EXPECT_EQ(plan(80 * kGiB, {.max_context = 64}, {.wanted_contexts = 8}).pages, 8 * 2 + 4);
  EXPECT_EQ(plan(80 * kGiB, {.max_context = 4096, .kv_memory = kGiB}, {.wanted_contexts = 8}).pages,
            8192 / 32);
  // However much it is offered, it leaves room to work in.
  EXPECT_NEAR(plan(27 * kGiB, {.max_context = 4096, .kv_memory = 100 * kGiB}, {.wanted_contexts = 64}).pages,
              5.75 * 256, 10);
}

TEST(Capacity, AServerTakesMostOfACardButHalfOfTheHost) {
  const auto gib = [](uint64_t free_bytes, bool is_dedicated) {
    return plan(free_bytes, {}, {.wanted_contexts = kMaxBatch}, is_dedicated).pages / 256.0;
  };
  EXPECT_NEAR(gib(139 * kGiB, true), 108, 4);
  EXPECT_NEAR(gib(139 * kGiB, false), 61, 1);
  // A little less free memory gives the same programs.
  EXPECT_EQ(gib(139 * kGiB, true), gib(139 * kGiB - kGiB / 10, true));
}

TEST(Capacity, RefusesWithTheNumbers) {
  EXPECT_THAT([] { plan(8 * kGiB); }, is_refused("8.00 GiB free", "14.96 GiB for weights"));
  EXPECT_THAT([] { plan(20 * kGiB, {.max_context = 131072}); }, is_refused("16.02 GiB for a KV cache"));
  EXPECT_THAT([] { plan(80 * kGiB, {.max_context = 131073}); },
              is_refused("max_position_embeddings is 131072"));
  EXPECT_THAT([] { plan(80 * kGiB, {.max_context = 16384, .kv_memory = kGiB}); },
              is_refused("2.02 GiB", "kv_memory is 1.00 GiB"));
  EXPECT_THAT([] { plan(80 * kGiB, {.kv_memory = 1}); }, is_refused("20.0 MiB", "kv_memory"));
}

TEST(Pages, ASequenceCannotTakeMoreThanIsFree) {
  PagePool pool(3, 4);
  Sequence sequence(pool);
  EXPECT_THAT([&] { sequence.reserve(9); }, is_refused("3 pages", "2"));
  EXPECT_EQ(pool.free_pages(), 2);
}

TEST(Pages, NoSlotIsSharedOrNullAndNoPageIsLost) {
  constexpr uint32_t kRows = 4;
  constexpr uint32_t kLongest = 20;
  constexpr uint32_t kPages = 3 * kLongest / kRows;
  EXPECT_TRUE(rc::check([](const std::vector<uint8_t>& changes) {
    PagePool pool(kPages + 1, kRows);
    Sequence sequences[] = {Sequence(pool), Sequence(pool), Sequence(pool)};
    for (const uint8_t change : changes) {
      Sequence& changed = sequences[change % 3];
      const uint32_t length = change / 3 % (kLongest + 1);
      changed.truncate(length);
      changed.reserve(length);
      while (changed.length() < length) changed.append(0);

      std::set<int32_t> slots;
      size_t pages = pool.free_pages();
      for (const Sequence& sequence : sequences) {
        pages += sequence.pages().size();
        for (uint32_t position = 0; position < sequence.length(); ++position) {
          const int32_t slot = sequence.kv_slot(position);
          RC_ASSERT(slots.insert(slot).second);
          RC_ASSERT(slot >= int32_t{kRows} && slot < int32_t{(kPages + 1) * kRows});
        }
      }
      RC_ASSERT(pages == size_t{kPages});
    }
  }));
}

/// Stands in for a device: a row holds the adapter and all the tokens up to its own.
TEST(Pages, ASequenceSeesOnlyItsOwnPastWhateverOthersDo) {
  constexpr uint32_t kRows = 3, kPages = 7;
  EXPECT_TRUE(rc::check([](const std::vector<uint32_t>& changes) {
    PagePool pool(kPages + 1, kRows);
    std::vector<std::vector<int32_t>> cache((kPages + 1) * kRows);
    Sequence sequences[] = {Sequence(pool), Sequence(pool), Sequence(pool), Sequence(pool, 1)};
    const auto content = [](const Sequence& sequence, uint32_t position) {
      std::vector row(sequence.tokens().begin(), sequence.tokens().begin() + position + 1);
      row.push_back(static_cast<int32_t>(sequence.adapter()));
      return row;
    };
    const auto copy = [&](int32_t from, int32_t to, uint32_t rows) {
      std::copy_n(&cache[from * kRows], rows, &cache[to * kRows]);
    };
    for (const uint32_t change : changes) {
      const uint64_t bits = mix(change);
      Sequence& changed = sequences[bits % 4];
      std::vector<int32_t> tokens(bits / 4 % 11);
      if (!tokens.empty()) tokens[bits / 64 % tokens.size()] = static_cast<int32_t>(bits >> 20 & 1);
      changed.release();
      if ((bits >> 24) % 16 == 0) pool.clear_prefix_cache();
      if ((bits >> 32) % 4 != 0 && changed.reuse_prefix(tokens, tokens.size() + 1, 0, copy)) {
        for (uint32_t position = changed.length(); position < tokens.size(); ++position) {
          changed.append(tokens[position]);
          cache[changed.kv_slot(position)] = content(changed, position);
        }
        changed.cache_full_pages();
      }
      for (const Sequence& sequence : sequences) {
        for (uint32_t position = 0; position < sequence.length(); ++position)
          RC_ASSERT(cache[sequence.kv_slot(position)] == content(sequence, position));
      }
    }
    for (Sequence& sequence : sequences) sequence.release();
    RC_ASSERT(pool.free_pages() == size_t{kPages});
  }));
}

TEST(Pages, TheLongestIdleGoFirstAndFromTheirEnd) {
  PagePool pool(5, 2);
  const auto cached_of = [&](const std::vector<int32_t>& tokens) {
    Sequence sequence(pool);
    EXPECT_TRUE(sequence.reuse_prefix(tokens, tokens.size() + 1, 0, [](auto...) {}));
    const uint32_t cached = sequence.length();
    while (sequence.length() < tokens.size()) sequence.append(tokens[sequence.length()]);
    sequence.release();
    return cached;
  };
  EXPECT_EQ(cached_of({1, 2, 3, 4, 5}), 0);
  EXPECT_EQ(cached_of({6, 7, 8}), 0);
  EXPECT_EQ(cached_of({1, 2, 3, 4, 5}), 4);
  EXPECT_EQ(cached_of({6, 7, 8}), 2);
}

}  // namespace
}  // namespace headrace::llm
