#include "bench/workload.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "engine/kv_splits.h"
#include "ops/sample/rule.h"

namespace headrace::bench {

Workload decode_step(const llm::Config& config, std::span<const uint32_t> lengths,
                     std::span<const int32_t> sequence_ids, const llm::LinearHook* hook) {
  using namespace llm::tensors;
  const auto batch = static_cast<uint32_t>(lengths.size());
  const uint32_t page_rows = llm::page_rows(config), context = std::ranges::max(lengths) + 1;
  const uint32_t width = ceil_div(context, page_rows);
  const auto greedy = std::bit_cast<std::array<int32_t, kSampleSettingsWords>>(ops::SampleSettings{});

  Workload work;
  auto& tables = work.tables;
  uint32_t pages = 0;
  for (const uint32_t length : lengths) {
    const uint32_t last = length / page_rows;
    for (uint32_t page = 0; page < width; ++page)
      tables[kPages].push_back(static_cast<int32_t>(pages + std::min(page, last)));
    tables[kPositions].push_back(static_cast<int32_t>(length));
    tables[kKvSlots].push_back(static_cast<int32_t>(pages * page_rows + length));
    tables[kSettings].insert(tables[kSettings].end(), greedy.begin(), greedy.end());
    pages += last + 1;
  }
  for (const int32_t id : sequence_ids) {
    const auto row = std::span(tables[kPages]).subspan(size_t{width} * id, width);
    tables[kSplitPages].insert(tables[kSplitPages].end(), row.begin(), row.end());
    tables[kSplitSequences].push_back(id);
  }
  if (!sequence_ids.empty()) llm::append_spans(sequence_ids, lengths, page_rows, tables[kSplitSpans]);
  work.graph =
      llm::step_graph(config, {.context = context, .pages = pages},
                      {.sequences = batch, .kv_splits = static_cast<uint32_t>(sequence_ids.size())}, hook);
  return work;
}

llm::Tables sequence_tables(uint32_t start, uint32_t rows, uint32_t page_rows) {
  const auto counting = [](uint32_t first, uint32_t count) {
    std::vector<int32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), first);
    return numbers;
  };
  return {{llm::tensors::kPages, counting(0, ceil_div(start + rows, page_rows))},
          {llm::tensors::kPositions, counting(start, rows)},
          {llm::tensors::kKvSlots, counting(start, rows)}};
}

Workload prefill_step(llm::Config config, uint32_t rows, uint32_t layers) {
  config.layers = std::min(config.layers, layers);
  std::erase_if(config.experts.layers, [&](uint32_t layer) { return layer >= layers; });
  const uint32_t page_rows = llm::page_rows(config);
  Workload work{
      llm::step_graph(config, {.context = rows, .pages = ceil_div(rows, page_rows)}, {.new_tokens = rows}),
      sequence_tables(0, rows, page_rows)};
  work.shape = llm::tuning_key(config, {.new_tokens = rows});
  for (uint32_t row = 0; row < rows; ++row)
    work.tables[llm::tensors::kTokens].push_back(static_cast<int32_t>(mix(row) % config.vocab));
  return work;
}

}  // namespace headrace::bench
