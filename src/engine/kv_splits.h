// How attention over long sequences is shared among cores. No device is involved.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "isa/machine.h"
#include "models/blocks.h"
#include "models/cache_groups.h"

namespace headrace::llm {

/// A decode step may cut its sequences into `splits` KV splits in all, each on one core for every KV head.
/// Layers with a window have `window_splits` instead. Merging them is one more dependency between cores, so
/// they must shorten the longest by `least_gain` tiles in the mean layer, or twice that with wide heads.
struct SplitRule {
  uint32_t splits = 0;
  uint32_t least_gain = 0;
  uint32_t window_splits = 0;
  uint32_t most_together = 1;  // the rows of a round that can share a split, in layers without a window
  /// A batch of up to this many sequences that has no split to spare is *crowded*. Its layers without a
  /// window may have `splits` more than one for each sequence, so that a long one does not hold up all the
  /// others.
  uint32_t largest_batch = 0;
};

SplitRule split_rule(const Config& config, const Machine& machine);

/// The sequence that each split belongs to, in the layers without a window and in those with one. The first
/// splits belong to sequences 0, 1, 2 and so on. A list is empty if those layers are not split.
struct Splits {
  std::vector<int32_t> full, windowed;
  uint32_t together = 1;  // in a round, each of `full` is for this many rows, from the one that it names on

  std::span<const int32_t> of(const LayerCache& layer) const { return layer.window != 0 ? windowed : full; }
  bool empty() const { return full.empty() && windowed.empty(); }
  StepShape shape(uint32_t sequences, uint32_t span = 1) const;
};

/// Makes the longest split as short as can be. There are none if the rule finds that they gain too little.
/// Otherwise their numbers depend only on the number of sequences, so one program serves.
Splits assign_splits(const SplitRule& rule, std::span<const KvGroup> groups,
                     std::span<const uint32_t> lengths);

/// Those of a round, which belong to rows. They depend only on the longest sequence, so that which sequence
/// has a split is known when the round is compiled.
Splits round_splits(const SplitRule& rule, std::span<const KvGroup> groups, uint32_t sequences, uint32_t span,
                    uint32_t longest);

/// About how many positions the longest split has, or with no splits, the longest sequence.
uint32_t longest_split(const Splits& splits, std::span<const uint32_t> lengths);

/// Appends a group's table of spans for a step: each sequence's splits cover the cached positions that it
/// sees, in about equal numbers of pages. In a round the splits belong to rows, and `lengths` has their
/// positions.
void append_spans(const Splits& splits, const KvGroup& group, std::span<const uint32_t> lengths,
                  std::vector<int32_t>& spans, uint32_t span = 1);

}  // namespace headrace::llm
