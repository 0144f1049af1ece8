#include "models/capacity.h"

#include <algorithm>
#include <string>

#include "isa/require.h"
#include "models/step.h"
#include "ops/attention/op.h"

namespace headrace::llm {
namespace {

/// Memory kept free for programs, their tables and their activations.
constexpr uint64_t kWorkingBytes = 64 << 20;

/// Memory kept free for a server's logits and long prefill chunks, and for the adapter pool.
constexpr uint64_t kServingBytes = uint64_t{4} << 30;

std::string size_text(uint64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  if (bytes < 1 << 20) return fmt::format("{} bytes", bytes);
  return bytes < 1 << 30 ? fmt::format("{:.1f} MiB", amount * 0x1p-20)
                         : fmt::format("{:.2f} GiB", amount * 0x1p-30);
}

/// The longest context of which `sequences` fit in `bytes`, but at least a page, so that a refusal
/// states the least that would do.
uint32_t context_within(const Config& config, uint64_t bytes, uint32_t sequences) {
  const uint64_t pages = std::max<uint64_t>(bytes / cache_layout(config, 1).bytes(), sequences + 1);
  return static_cast<uint32_t>(
      std::min<uint64_t>((pages - 1) / sequences * page_rows(config), config.max_positions));
}

}  // namespace

uint32_t page_rows(const Config& config) { return ops::attention_tile(config.head_dim).rows; }

uint64_t kv_row_bytes(const Config& config) { return cache_layout(config, 1).pitch(); }

Layout cache_layout(const Config& config, uint32_t pages) {
  return {.planes = config.layers, .rows = pages * page_rows(config), .cols = 2 * config.kv_width()};
}

Capacity capacity_for(const Config& config, uint32_t context, const Demand& demand) {
  const uint32_t length = demand.length > 0 ? demand.length : context;
  const uint64_t pages = uint64_t{demand.sequences} * ceil_div(length, page_rows(config)) + 1;
  require(pages * page_rows(config) <= INT32_MAX,
          "{} sequences of {} tokens exceed the limit of {} in the KV cache", demand.sequences, length,
          INT32_MAX);
  return {.context = context, .pages = static_cast<uint32_t>(pages)};
}

Capacity plan_capacity(const Config& config, const LLMOptions& options, const Demand& demand,
                       uint64_t free_bytes) {
  uint64_t weight_bytes = 0;
  for (const Weight& weight : weights_of(config)) weight_bytes += weight.allocated_bytes();
  const uint64_t room = free_bytes - std::min(free_bytes, weight_bytes + kWorkingBytes);

  // Unless told otherwise, leave half of the room to whatever else the machine runs.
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
  const uint64_t spendable = std::min(budget, room - std::min(room / 2, kServingBytes));
  const auto wanted = std::min<uint64_t>(
      {uint64_t{demand.wanted_contexts} * ceil_div(context, page_rows(config)) + 1,
       spendable / cache_layout(config, 1).bytes(), INT32_MAX / page_rows(config) / config.layers});
  capacity.pages = std::max(capacity.pages, static_cast<uint32_t>(wanted));
  const uint64_t cache_bytes = cache_layout(config, capacity.pages).bytes();
  const uint32_t tokens = (capacity.pages - 1) * page_rows(config);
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
