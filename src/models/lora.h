// How the graph of a step applies adapters, and the tables that say which to which rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/weights.h"
#include "graph/graph.h"
#include "isa/footprint.h"
#include "ops/low_rank/op.h"

namespace headrace::llm {

/// A bank gives out its ranks in pages of this many.
constexpr uint32_t kPageRanks = kExpandPageRanks;

namespace tensors {
constexpr const char* kShrinkPages = "shrink_pages";  // an ops::RankList, with the next two
constexpr const char* kExpandPages = "expand_pages";
constexpr const char* kLiveRanks = "live_ranks";
constexpr const char* kRankMask = "rank_mask";  // f32 [sequences, listed]: 1 for its own ranks, or else 0
}  // namespace tensors

struct Adaptation {
  BankShape bank;        // of no ranks, for a step without adapters
  uint32_t listed = 0;   // the most ranks that the rows of a step use together, if they are few; 0: all
  bool overlaps = true;  // false, for experiments: a base product waits until its shrink is over
};

/// Whether a step reads only the pages that it lists. A taller one multiplies by the whole bank.
constexpr bool lists_ranks(uint32_t rows) { return rows <= kMatvecMaxRows; }

/// The length of a program's list decides how many cores shrink. Each length is a program, so there are few.
inline uint32_t listed_for(uint32_t ranks, const BankShape& bank) {
  uint32_t listed = 2 * kPageRanks;
  while (listed < ranks) listed *= 4;
  return std::min(listed, bank.ranks);
}

class LowRank {
 public:
  /// Declares the tables.
  LowRank(Graph& graph, const Adaptation& adaptation, uint32_t sequences, uint32_t rows);

  /// `base`, plus what the adapters add to a projection of x. The nodes' names start with `name`.
  Value adapted(const std::string& name, Value base, Value x, Value shrinks, Value expands,
                DType result) const;

 private:
  Graph& graph_;
  bool is_listed_, overlaps_;
  ops::RankList list_;
  Value mask_{};
};

struct RankTables {
  std::vector<int32_t> list;  // of pages, as `expand` takes them
  int32_t live = 0;
  std::vector<float> mask;

  std::vector<int32_t> shrink_pages() const;
};

/// For sequences that use these pages of the bank each. With `whole`, the list is all pages in their order.
/// Otherwise it has those in use, each once.
RankTables compose(std::span<const std::span<const int32_t>> sequences, uint32_t listed, bool whole);

}  // namespace headrace::llm
