// How much KV cache a model gets, and whether it fits the device at all.
#pragma once

#include <cstdint>
#include <string_view>

#include "headrace/llm.h"
#include "isa/layout.h"
#include "models/config.h"

namespace headrace::llm {

/// The most sequences in a step.
constexpr uint32_t kMaxBatch = 256;

/// What the cache must hold at one time.
struct Demand {
  uint32_t sequences = 1;
  uint32_t length = 0;  // positions in each; 0: the whole context
  /// Whole contexts that it should hold if the memory is there. With 0, it grows when requests need more.
  uint32_t wanted_contexts = 0;
};

struct Memory {
  uint64_t free_bytes = 0;
  bool is_dedicated = false;  // a GPU's, unlike the host's, which everything else on the machine needs too
};

struct Capacity {
  uint32_t context = 0;  // the longest sequence, which sets the width of a page table
  uint32_t pages = 0;    // in the pool, the null pages included
};

/// `option` is LLMOptions::kv_cache. Throws InputError if it has an unknown value.
Config with_kv_cache(Config config, std::string_view option);

/// The positions in a page.
uint32_t page_rows(const Config& config);

/// The first pages of the cache, where padding rows write. Up to half of a step's rows may be padding, and
/// each needs a slot of its own.
uint32_t null_pages(const Config& config);

/// The bytes of the keys and values of one position in one layer.
uint64_t kv_row_bytes(const Config& config);

/// The cache has a plane for each layer. A page is the same rows of every plane.
Layout cache_layout(const Config& config, uint32_t pages);

/// Just enough pages for `demand`, whatever the memory.
Capacity capacity_for(const Config& config, uint32_t context, const Demand& demand);

/// The pages for that many contexts, or as many as `room` can spare. It is what the weights leave.
uint32_t pages_within(const Config& config, const LLMOptions& options, uint32_t context, uint32_t contexts,
                      const Memory& room);

/// Fills in the options' defaults. Throws InputError, with the numbers, if the weights and the cache
/// would take more than is free or break a limit of the options or the model.
Capacity plan_capacity(const Config& config, const LLMOptions& options, const Demand& demand,
                       const Memory& memory);

}  // namespace headrace::llm
