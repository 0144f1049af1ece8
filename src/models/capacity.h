// How much KV cache a model gets, and whether it fits the device at all.
#pragma once

#include <cstdint>

#include "headrace/llm.h"
#include "isa/layout.h"
#include "models/config.h"

namespace headrace::llm {

/// What the cache must hold at one time.
struct Demand {
  uint32_t sequences = 1;
  uint32_t length = 0;           // positions in each; 0: the whole context
  uint32_t wanted_contexts = 0;  // whole contexts that it should hold if the memory is there
};

struct Capacity {
  uint32_t context = 0;  // the longest sequence, which sets the width of a page table
  uint32_t pages = 0;    // in the pool, the null page included
};

/// The positions in a page.
uint32_t page_rows(const Config& config);

/// The bytes of the keys and values of one position in one layer.
uint64_t kv_row_bytes(const Config& config);

/// The cache has a plane for each layer. A page is the same rows of every plane.
Layout cache_layout(const Config& config, uint32_t pages);

/// Just enough pages for `demand`, whatever the memory.
Capacity capacity_for(const Config& config, uint32_t context, const Demand& demand);

/// Fills in the options' defaults. Throws InputError, with the numbers, if the weights and the cache
/// would take more than `free_bytes` or break a limit of the options or the model.
Capacity plan_capacity(const Config& config, const LLMOptions& options, const Demand& demand,
                       uint64_t free_bytes);

}  // namespace headrace::llm
