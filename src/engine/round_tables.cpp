#include "engine/round_tables.h"

#include <algorithm>
#include <utility>

#include "engine/batch.h"

namespace headrace::llm {

static_assert(kMostRoundRows <= kMaxBatch / 2, "each row has a slot of its own in the null pages");

RoundTables::RoundTables(const Config& config, const Pages& pages, const StepShape& shape, Splits splits,
                         std::vector<Chain> chains)
    : pages_(pages),
      groups_(kv_groups(config)),
      has_draft_model_(config.drafter != nullptr),
      shape_(shape),
      splits_(std::move(splits)),
      chains_(std::move(chains)) {}

Tables RoundTables::at(uint32_t offset) const {
  Tables tables;
  std::vector<uint32_t> positions;
  for (const Chain& chain : chains_) {
    const uint32_t length = offset < chain.reach ? chain.start + offset : 0;
    for (uint32_t row = 0; row < shape_.span; ++row) positions.push_back(length + row);
    if (!has_draft_model_) continue;
    tables[tensors::kLengths].push_back(static_cast<int32_t>(length));
    add_previous_slot(pages_, chain.sequence, length, tables);
  }
  tables[tensors::kPositions].assign(positions.begin(), positions.end());
  for (const KvGroup& group : groups_) {
    tables[group.name(tensors::kKvSlots)] = slots_at(kind_of(group), offset);
    if (!splits_.of(group).empty())
      append_spans(splits_, group, positions, tables[group.name(tensors::kSplitSpans)], shape_.span);
  }
  return tables;
}

std::vector<int32_t> RoundTables::slots_at(CacheKind kind, uint32_t offset) const {
  std::vector<int32_t> slots;
  slots.reserve(shape_.rows());
  for (const Chain& chain : chains_) {
    for (uint32_t own = offset; own < offset + shape_.span; ++own) {
      slots.push_back(own < chain.reach ? chain.sequence->kv_slot(kind, chain.start + own)
                                        : static_cast<int32_t>(slots.size()));
    }
  }
  return slots;
}

Tables side_by_side(std::span<const Tables> alternatives,
                    const std::function<uint32_t(const std::string&)>& rows_of) {
  Tables joined;
  for (const auto& [name, first] : alternatives.front()) {
    const size_t rows = rows_of(name), cols = first.size() / rows;
    std::vector<int32_t>& words = joined[name] = std::vector<int32_t>(first.size() * alternatives.size());
    for (size_t i = 0; i < alternatives.size(); ++i) {
      const std::vector<int32_t>& own = alternatives[i].at(name);
      for (size_t row = 0; row < rows; ++row)
        std::copy_n(&own[row * cols], cols, &words[(row * alternatives.size() + i) * cols]);
    }
  }
  return joined;
}

}  // namespace headrace::llm
