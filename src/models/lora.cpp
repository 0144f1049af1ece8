#include "models/lora.h"

#include <algorithm>
#include <numeric>

#include "isa/require.h"
#include "ops/elementwise/op.h"
#include "ops/matmul/op.h"

namespace headrace::llm {

using enum DType;

LowRank::LowRank(Graph& graph, const Adaptation& adaptation, uint32_t sequences, uint32_t rows)
    : graph_(graph), is_listed_(lists_ranks(rows)), overlaps_(adaptation.overlaps) {
  const uint32_t listed = is_listed_ && adaptation.listed != 0 ? adaptation.listed : adaptation.bank.ranks;
  mask_ = graph.input(tensors::kRankMask, {.dtype = kF32, .rows = sequences, .cols = listed});
  if (!is_listed_) return;
  list_ = {graph.input(tensors::kShrinkPages, {.dtype = kI32, .cols = listed / kShrinkPageRanks}),
           graph.input(tensors::kExpandPages, {.dtype = kI32, .cols = listed / kExpandPageRanks}),
           graph.input(tensors::kLiveRanks, {.dtype = kI32})};
}

Value LowRank::adapted(const std::string& name, Value base, Value x, Value shrinks, Value expands,
                       DType result) const {
  const auto named = [&](const char* part, Value value) { return graph_.named(name + part, value); };
  if (is_listed_) {
    const Value shrunk = named("_shrunk", ops::shrink(graph_, x, mask_, shrinks, list_));
    return named("_adapted", ops::expand(graph_, base, shrunk, expands, list_, result, overlaps_));
  }
  const Value all = named("_shrunk", ops::matmul(graph_, x, shrinks, kF32));
  const Value own = named("_masked", ops::mul(graph_, all, mask_, kBf16));
  const Value gain = named("_expanded", ops::transposed_matmul(graph_, own, expands, kF32));
  return named("_adapted", ops::add(graph_, gain, base, result));
}

RankTables compose(std::span<const std::span<const int32_t>> sequences, uint32_t listed, bool whole) {
  RankTables tables{.mask = std::vector<float>(sequences.size() * listed)};
  std::vector<int32_t>& list = tables.list;
  list.resize(whole ? listed / kPageRanks : 0);
  std::iota(list.begin(), list.end(), 0);
  for (size_t row = 0; row < sequences.size(); ++row) {
    for (const int32_t page : sequences[row]) {
      const size_t place = std::ranges::find(list, page) - list.begin();
      if (place == list.size()) list.push_back(page);
      ensure(list.size() * kPageRanks <= listed, "a step lists all the ranks of its rows");
      std::fill_n(&tables.mask[row * listed + place * kPageRanks], kPageRanks, 1);
    }
  }
  tables.live = static_cast<int32_t>(list.size() * kPageRanks);
  list.resize(listed / kPageRanks);
  return tables;
}

std::vector<int32_t> RankTables::shrink_pages() const {
  constexpr int32_t kParts = kPageRanks / kShrinkPageRanks;
  std::vector<int32_t> pages;
  for (const int32_t page : list) {
    for (int32_t part = 0; part < kParts; ++part) pages.push_back(page * kParts + part);
  }
  return pages;
}

}  // namespace headrace::llm
