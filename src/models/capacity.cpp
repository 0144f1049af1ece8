#include "models/capacity.h"

#include <algorithm>
#include <bit>
#include <string>

#include "isa/require.h"
#include "models/step.h"
#include "ops/attention/op.h"

namespace headrace::llm {
namespace {

/// Memory kept free for programs, their tables and their activations.
constexpr uint64_t kWorkingBytes = 64 << 20;

/// An estimate for the activations and logits of all of a model's programs, and for the adapter pool.
uint64_t serving_bytes(const Config& config) {
  constexpr uint64_t kRowsOfAllPrograms = 36 << 10, kRowsOfLogits = 6 * kMaxBatch;
  constexpr uint64_t kRowsOfSkinnyPrograms = 192;  // whose layers do not share their results' memory
  constexpr uint64_t kAdapterBytes = uint64_t{2} << 30;
  const uint64_t experts = uint64_t{config.experts.top} * (config.experts.intermediate + config.hidden);
  const uint64_t row_bytes =
      8 * (std::max<uint64_t>(config.intermediate, experts) + uint64_t{4} * config.hidden);
  return (kRowsOfAllPrograms + kRowsOfSkinnyPrograms * config.layers) * row_bytes +
         kRowsOfLogits * config.vocab * sizeof(float) + kAdapterBytes;
}

/// Programs are compiled for a number of pages. A coarse number is the same at the next start, when the free
/// memory differs a little, and so the programs are found in the cache.
uint64_t coarsely(uint64_t pages) {
  const uint64_t unit = std::max<uint64_t>(std::bit_floor(pages) / 16, 1);
  return pages / unit * unit;
}

std::string size_text(uint64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  if (bytes < 1 << 20) return fmt::format("{} bytes", bytes);
  return bytes < 1 << 30 ? fmt::format("{:.1f} MiB", amount * 0x1p-20)
                         : fmt::format("{:.2f} GiB", amount * 0x1p-30);
}

/// The longest context of which `sequences` fit in `bytes`, but at least a page, so that a refusal
/// states the least that would do.
uint32_t context_within(const Config& config, uint64_t bytes, uint32_t sequences) {
  const uint64_t pages =
      std::max<uint64_t>(bytes / cache_layout(config, 1).bytes(), sequences + null_pages(config));
  return static_cast<uint32_t>(
      std::min<uint64_t>((pages - null_pages(config)) / sequences * page_rows(config), config.max_positions));
}

}  // namespace

Config with_kv_cache(Config config, std::string_view option) {
  require(option == "bf16" || option == "fp8", "kv_cache is {:?}, but it must be bf16 or fp8", option);
  config.kv_cache = option == "fp8" ? DType::kFp8 : DType::kBf16;
  return config;
}

uint32_t page_rows(const Config& config) { return ops::attention_tile(config.head_dim).rows; }

uint32_t null_pages(const Config& config) { return ceil_div(kMaxBatch / 2, page_rows(config)); }

uint64_t kv_row_bytes(const Config& config) { return cache_layout(config, 1).pitch(); }

Layout cache_layout(const Config& config, uint32_t pages) {
  return {.dtype = config.kv_cache,
          .planes = config.layers,
          .rows = pages * page_rows(config),
          .cols = 2 * config.kv_width()};
}

Capacity capacity_for(const Config& config, uint32_t context, const Demand& demand) {
  const uint32_t length = demand.length > 0 ? demand.length : context;
  const uint64_t pages =
      uint64_t{demand.sequences} * ceil_div(length, page_rows(config)) + null_pages(config);
  require(pages * page_rows(config) <= INT32_MAX,
          "{} sequences of {} tokens exceed the limit of {} in the KV cache", demand.sequences, length,
          INT32_MAX);
  return {.context = context, .pages = static_cast<uint32_t>(pages)};
}

uint32_t pages_within(const Config& config, const LLMOptions& options, uint32_t context, uint32_t contexts,
                      const Memory& room) {
  const uint64_t bytes = room.free_bytes, page_bytes = cache_layout(config, 1).bytes();
  const uint64_t spare = bytes - std::min(bytes / 2, serving_bytes(config));
  const uint64_t share = room.is_dedicated ? bytes / 10 * 9 : bytes / 2;
  return static_cast<uint32_t>(std::min<uint64_t>(
      {uint64_t{contexts} * ceil_div(context, page_rows(config)) + null_pages(config),
       coarsely(spare / page_bytes),
       options.kv_memory > 0 ? options.kv_memory / page_bytes : coarsely(share / page_bytes),
       INT32_MAX / page_rows(config) / config.layers}));
}

Capacity plan_capacity(const Config& config, const LLMOptions& options, const Demand& demand,
                       const Memory& memory) {
  const uint64_t free_bytes = memory.free_bytes;
  uint64_t weight_bytes = 0;
  for (const Weight& weight : weights_of(config)) weight_bytes += weight.allocated_bytes();
  const uint64_t room = free_bytes - std::min(free_bytes, weight_bytes + kWorkingBytes);

  // Unless told otherwise, one context takes at most half of the room.
  const uint64_t budget = options.kv_memory > 0 ? std::min(options.kv_memory, room) : room / 2;
  uint32_t context = options.max_context;
  if (context == 0) {
    context = std::max(context_within(config, budget, demand.sequences),
                       std::min(demand.length, config.max_positions));
  }
  require(context <= config.max_positions, "max_context is {}, but the model's max_position_embeddings is {}",
          context, config.max_positions);
  require(demand.length <= context, "sequences of {} tokens exceed the context of {}", demand.length,
          context);

  Capacity capacity = capacity_for(config, context, demand);
  capacity.pages = std::max(capacity.pages, pages_within(config, options, context, demand.wanted_contexts,
                                                         {room, memory.is_dedicated}));
  const uint64_t cache_bytes = cache_layout(config, capacity.pages).bytes();
  const uint32_t tokens = (capacity.pages - null_pages(config)) * page_rows(config);
  require(options.kv_memory == 0 || cache_bytes <= options.kv_memory,
          "a KV cache for {} tokens takes {}, but kv_memory is {}", tokens, size_text(cache_bytes),
          size_text(options.kv_memory));
  require(cache_bytes <= room,
          "the model is too big for the device, which has {} free: it needs {} for weights, {} for a KV "
          "cache of {} tokens and {} to work in",
          size_text(free_bytes), size_text(weight_bytes), size_text(cache_bytes), tokens,
          size_text(kWorkingBytes));
  return capacity;
}

}  // namespace headrace::llm
