// How attention over long sequences is shared among cores. No device is involved.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "checkpoint/config.h"
#include "isa/machine.h"

namespace headrace::llm {

/// A decode step may cut its sequences into `parts` parts in all, each on a core for every KV head. Joining
/// them is one more dependency between cores, so it must take `least_gain` pages off the longest piece.
struct SplitRule {
  uint32_t parts = 0;
  uint32_t least_gain = 0;
};

SplitRule split_rule(const Config& config, const Machine& machine);

/// The sequence that each part belongs to, such that the longest part is as short as can be. Part i of the
/// first few is sequence i's. The result is empty if the rule finds a split not worth while.
std::vector<int32_t> share_parts(const SplitRule& rule, std::span<const uint32_t> lengths,
                                 uint32_t page_rows);

/// About how many positions the longest part has, or with no parts, the longest sequence.
uint32_t longest_part(std::span<const int32_t> owners, std::span<const uint32_t> lengths);

/// Appends ops::KvParts::spans for a step: each sequence's parts cover it, in about equal numbers of pages.
void append_spans(std::span<const int32_t> owners, std::span<const uint32_t> lengths, uint32_t page_rows,
                  std::vector<int32_t>& spans);

}  // namespace headrace::llm
