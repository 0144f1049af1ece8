#include "llm/prefill.h"

#include <algorithm>
#include <vector>

#include "llm/architecture.h"

namespace headrace::llm {

Prefill::Prefill(Model& model)
    : pipeline_(model, prefill_graph(model.config(), model.capacity())),
      spare_slot_(PagePool::kSparePage * model.pages().page_rows()) {}

void Prefill::run(Sequence& sequence, std::span<const int32_t> tokens) {
  if (tokens.empty()) return;
  const uint32_t start = sequence.length();
  const auto length = static_cast<uint32_t>(tokens.size());
  sequence.reserve(start + length);
  pipeline_.write_pages(tensors::kPages, 0, sequence);

  // The last step is filled up with dead rows. They come after the live ones, which so never see them.
  const auto prepare = [&](uint32_t first, uint32_t count) {
    std::vector<int32_t> ids;
    std::vector<int32_t> positions;
    std::vector<int32_t> slots;
    for (uint32_t i = first * kPrefillRows; i < (first + count) * kPrefillRows; ++i) {
      const bool live = i < length;
      ids.push_back(live ? tokens[i] : tokens.back());
      positions.push_back(static_cast<int32_t>(start + i));
      slots.push_back(live ? sequence.slot(start + i) : static_cast<int32_t>(spare_slot_ + i % kPrefillRows));
    }
    pipeline_.write(tensors::kTokens, ids);
    pipeline_.write(tensors::kPositions, positions);
    pipeline_.write(tensors::kSlots, slots);
  };
  const auto collect = [&](uint32_t step) {
    const uint32_t end = std::min((step + 1) * kPrefillRows, length);
    for (uint32_t i = step * kPrefillRows; i < end; ++i) sequence.append(tokens[i]);
    return true;
  };
  pipeline_.run({.steps = ceil_div(length, kPrefillRows), .prepare = prepare, .collect = collect});
}

}  // namespace headrace::llm
