#include "llm/inspect.h"

#include <algorithm>
#include <chrono>
#include <deque>

#include "compiler/compile.h"
#include "isa/require.h"
#include "llm/architecture.h"
#include "llm/decode.h"
#include "llm/session.h"
#include "llm/weights.h"
#include "runtime/open.h"

namespace headrace::llm {
namespace {

constexpr uint32_t kCompiledContext = 4096;

/// Warming up ends after this long or after kBenchSteps, whichever is sooner.
constexpr std::chrono::milliseconds kWarmUp{500};

uint64_t weight_bytes(const Config& config) {
  uint64_t bytes = 0;
  for (const Weight& weight : weights_of(config)) bytes += weight.bytes();
  return bytes;
}

/// The mean over kBenchSteps steps, with the sequences at first of these lengths.
uint64_t bytes_per_step(const Config& config, std::span<const uint32_t> firsts) {
  const auto batch = static_cast<uint32_t>(firsts.size());
  uint64_t cached_rows = 0;
  for (const uint32_t first : firsts) {
    for (uint32_t position = first; position < first + kBenchSteps; ++position) {
      for (const uint32_t window : config.windows)
        cached_rows += window > 0 ? std::min(position, window - 1) : position;
    }
  }
  // A table that serves only as the embedding is read one row for each sequence.
  const uint64_t unread_rows = config.tied ? 0 : config.vocab - std::min(batch, config.vocab);
  return weight_bytes(config) - unread_rows * config.hidden * bytes_of(DType::kBf16) +
         cached_rows * kv_row_bytes(config) / kBenchSteps;
}

double predicted_ms(const Model& model, std::span<const uint32_t> contexts) {
  const Config& config = model.config();
  const Machine machine = model.device().machine();
  const std::vector<int32_t> owners = share_parts(split_rule(config, machine), contexts, page_rows(config));
  return 1e-6 * predict(decode_graph(config, model.capacity(), contexts.size(), owners.size()), machine,
                        {.costs = model.costs()}, longest_part(owners, contexts));
}

}  // namespace

Graph decode_graph(const Config& config, uint32_t batch) {
  require_batch(batch);
  const Capacity capacity =
      capacity_for(config, std::min(config.max_positions, kCompiledContext), {.sequences = batch});
  return decode_graph(config, capacity, batch);
}

DecodeBench bench_decode(const std::filesystem::path& folder, const LLMOptions& options,
                         std::span<const uint32_t> contexts) {
  using Clock = std::chrono::steady_clock;
  const auto batch = static_cast<uint32_t>(contexts.size());
  require_batch(batch);
  std::vector<uint32_t> firsts;
  for (const uint32_t context : contexts) {
    require(context <= INT32_MAX, "context is {}, but the limit is {}", context, INT32_MAX);
    firsts.push_back(context - std::min(context, kBenchSteps / 2));
  }
  const OpenedDevice opened = open_device(options.device, options.threads);
  Device& device = *opened.device;
  Model model(device, folder, options,
              {.sequences = batch, .length = std::ranges::max(firsts) + kBenchSteps});
  const Config& config = model.config();
  Decode decode(model, batch);

  // Random keys and values stand in for a prompt.
  Buffer& cache = *model.buffers().at(tensors::kCache);
  cache.fill_random(0, 0, 1);
  std::deque<Sequence> sequences;
  std::vector<Decode::Row> rows;
  for (uint32_t i = 0; i < batch; ++i) {
    Sequence& sequence = sequences.emplace_back(model.pages());
    sequence.reserve(firsts[i]);
    while (sequence.length() < firsts[i]) sequence.append(0);
    rows.push_back({&sequence, static_cast<int32_t>(mix(i) % config.vocab),
                    choose_sampling(model.generation_config(), {.seed = i})});
  }

  const Clock::time_point warm = Clock::now() + kWarmUp;
  decode.run(rows, kBenchSteps, [&](std::span<const int32_t>) { return Clock::now() < warm; });
  for (uint32_t i = 0; i < batch; ++i) sequences[i].truncate(firsts[i]);

  const Clock::time_point start = Clock::now();
  decode.run(rows, kBenchSteps, [](std::span<const int32_t>) { return true; });
  const std::chrono::duration<double, std::milli> elapsed = Clock::now() - start;

  const uint64_t allocated_bytes = device.allocated_bytes();
  return {.ms_per_step = elapsed.count() / kBenchSteps,
          .predicted_ms_per_step = predicted_ms(model, contexts),
          .bytes_per_step = bytes_per_step(config, firsts),
          .read_ceiling_gb_s = device.measure_read_ceiling() * 1e-9,
          .allocated_bytes = allocated_bytes,
          .weight_bytes = weight_bytes(config),
          .kv_bytes = cache.layout().bytes(),
          .info = model.info(opened.passed_over),
          .trace = decode.trace()};
}

std::vector<float> forced_logits(const std::filesystem::path& folder, const LLMOptions& options,
                                 std::span<const int32_t> tokens, uint32_t prefilled) {
  const OpenedDevice opened = open_device(options.device, options.threads);
  Model model(*opened.device, folder, options);
  return Session(model).forced_logits(tokens, prefilled);
}

}  // namespace headrace::llm
