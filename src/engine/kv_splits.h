// How attention over long sequences is shared among cores. No device is involved.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "isa/machine.h"
#include "models/config.h"

namespace headrace::llm {

/// A decode step may cut its sequences into `splits` KV splits in all, each on one core for every KV head.
/// Merging them is one more dependency between cores, so they must shorten the longest by `least_gain` pages.
struct SplitRule {
  uint32_t splits = 0;
  uint32_t least_gain = 0;
};

SplitRule split_rule(const Config& config, const Machine& machine);

/// The sequence that each split belongs to, such that the longest split is as short as can be. The first
/// splits belong to sequences 0, 1, 2 and so on. The result is empty if the rule finds that splitting gains
/// too little.
std::vector<int32_t> assign_splits(const SplitRule& rule, std::span<const uint32_t> lengths,
                                   uint32_t page_rows);

/// About how many positions the longest split has, or with no splits, the longest sequence.
uint32_t longest_split(std::span<const int32_t> sequence_ids, std::span<const uint32_t> lengths);

/// Appends the table of spans for a step: each sequence's splits cover it, in about equal numbers of pages.
void append_spans(std::span<const int32_t> sequence_ids, std::span<const uint32_t> lengths,
                  uint32_t page_rows, std::vector<int32_t>& spans);

}  // namespace headrace::llm
