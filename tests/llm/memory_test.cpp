#include <rapidcheck.h>

#include <set>

#include "llm/capacity.h"
#include "llm/checkpoints.h"
#include "llm/pages.h"

namespace headrace::llm {
namespace {

constexpr uint64_t kGiB = uint64_t{1} << 30;

/// Llama 3.1 8B has 14.96 GiB of weights, and 128 KiB of keys and values a token, in pages of 32.
Capacity plan(uint64_t free_bytes, const LLMOptions& options = {}, const Demand& demand = {}) {
  const Config config =
      parse_config(R"({"model_type": "llama", "intermediate_size": 14336, "vocab_size": 128256,
                                         "num_key_value_heads": 8, "max_position_embeddings": 131072})",
                   "8B");
  return plan_capacity(config, options, demand, free_bytes);
}

TEST(Capacity, DefaultsToTheModelsContextOrHalfOfWhatIsLeft) {
  EXPECT_EQ(plan(80 * kGiB).context, 131072);
  EXPECT_EQ(plan(80 * kGiB).pages, 131072 / 32 + 1);
  EXPECT_NEAR(plan(19 * kGiB).context, 16384, 200);
}

TEST(Capacity, FollowsTheOptions) {
  EXPECT_EQ(plan(80 * kGiB, {.kv_memory = kGiB}).context, 8192 - 32);
  EXPECT_NEAR(plan(19 * kGiB, {.kv_memory = 100 * kGiB}).context, 32768, 400);
  EXPECT_EQ(plan(80 * kGiB, {.max_context = 33}).context, 33);
  EXPECT_EQ(plan(80 * kGiB, {.max_context = 33}).pages, 3);
  EXPECT_EQ(plan(80 * kGiB, {}, {.sequences = 4, .length = 65}).pages, 4 * 3 + 1);
}

TEST(Capacity, RefusesWithTheNumbers) {
  EXPECT_THAT([] { plan(8 * kGiB); }, is_refused("8.00 GiB free", "14.96 GiB for weights"));
  EXPECT_THAT([] { plan(20 * kGiB, {.max_context = 131072}); }, is_refused("16.00 GiB for a KV cache"));
  EXPECT_THAT([] { plan(80 * kGiB, {.max_context = 131073}); },
              is_refused("max_position_embeddings is 131072"));
  EXPECT_THAT([] { plan(80 * kGiB, {.max_context = 16384, .kv_memory = kGiB}); },
              is_refused("2.00 GiB", "kv_memory is 1.00 GiB"));
  EXPECT_THAT([] { plan(80 * kGiB, {.kv_memory = 1}); }, is_refused("8.0 MiB", "kv_memory"));
}

TEST(Pages, ASequenceCannotTakeMoreThanIsFree) {
  PagePool pool(3, 4);
  Sequence sequence(pool);
  EXPECT_THAT([&] { sequence.reserve(9); }, is_refused("3 pages", "2"));
  EXPECT_EQ(pool.free_pages(), 2);
}

TEST(Pages, NoSlotIsSharedOrSpareAndNoPageIsLost) {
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
          const int32_t slot = sequence.slot(position);
          RC_ASSERT(slots.insert(slot).second);
          RC_ASSERT(slot >= int32_t{kRows} && slot < int32_t{(kPages + 1) * kRows});
        }
      }
      RC_ASSERT(pages == size_t{kPages});
    }
  }));
}

}  // namespace
}  // namespace headrace::llm
