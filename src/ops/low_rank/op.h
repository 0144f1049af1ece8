// Products with the two factors of low-rank updates, of which each row of a batch may have its own.
//
// Both factors are bf16 with a row for each rank, and lie in pages. A table *lists* the pages of the ranks
// that a step may use, and another says how many of those are *live*. Only the live ones are read, and they
// must be finite.
//
// `shrink`: bf16 out [rows, cols] = x [rows, k] times the transpose of the listed ranks from register `first`
// on, times the f32 `mask`. It is exactly zero where the mask is, and from the page after rank `last` on. The
// tiles are those of a matvec of one block, with a load.pages for each column of them.
//
// A node sums over k in some `parts`, which start on whole tiles and share those as evenly as they can, the
// last taking the rest. Their results lie side by side.
//
// `expand`: out [rows, cols] = addend + each of the `parts` of bf16 shrunk [rows, parts x ranks] times the
// listed ranks, of the pages up to register `last`. Each page is an expand_tile(), in which the result's
// columns start at `phase`.
#pragma once

#include "graph/graph.h"

namespace headrace::ops {

/// Tables of i32, for some number of listed ranks.
struct RankList {
  Value shrink_pages{};  // [1, listed / kShrinkPageRanks]
  Value expand_pages{};  // [1, listed / kExpandPageRanks]
  Value live{};          // [1, 1]
};

/// x [rows, k] and factors [ranks, k] give [rows, parts x listed]. `mask` is [rows or 1, listed].
Value shrink(Graph& graph, Value x, Value mask, Value factors, const RankList& list);

/// addend [rows, n] plus what shrink() gave, times factors [ranks, n].
/// With `overlaps`, `shrunk` may be computed while the addend is.
Value expand(Graph& graph, Value addend, Value shrunk, Value factors, const RankList& list, DType result,
             bool overlaps = true);

}  // namespace headrace::ops
