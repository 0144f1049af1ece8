#include "engine/kv_splits.h"

#include <algorithm>

#include "isa/scalar.h"

namespace headrace::llm {
namespace {

/// Every merge reads all the parts.
constexpr uint32_t kMostParts = 32;

/// About what a Hopper core attends to in the time of the merge and its dependency.
constexpr uint32_t kLeastGain = 12;

}  // namespace

SplitRule split_rule(const Config& config, const Machine& machine) {
  // A window bounds a layer's work already, and such a layer is never split.
  if (std::ranges::count(config.windows, 0U) == 0) return {};
  // One core is left to append to the cache.
  return {.parts = std::min((machine.cores - 1) / config.kv_heads, kMostParts), .least_gain = kLeastGain};
}

std::vector<int32_t> share_parts(const SplitRule& rule, std::span<const uint32_t> lengths,
                                 uint32_t page_rows) {
  struct Share {
    uint32_t pages = 0, parts = 1;

    uint32_t longest() const { return ceil_div(pages, parts); }
  };
  if (rule.parts <= lengths.size()) return {};
  std::vector<Share> shares;
  std::vector<int32_t> owners;
  for (const uint32_t length : lengths) {
    owners.push_back(static_cast<int32_t>(shares.size()));
    shares.push_back({.pages = ceil_div(length, page_rows)});
  }

  const auto slowest = [&] { return std::ranges::max_element(shares, {}, &Share::longest); };
  const uint32_t whole = slowest()->longest();
  while (owners.size() < rule.parts) {
    owners.push_back(static_cast<int32_t>(slowest() - shares.begin()));
    shares[owners.back()].parts += 1;
  }
  if (whole - slowest()->longest() < rule.least_gain) owners.clear();
  return owners;
}

uint32_t longest_part(std::span<const int32_t> owners, std::span<const uint32_t> lengths) {
  uint32_t longest = 0;
  for (int32_t row = 0; row < std::ssize(lengths); ++row)
    longest =
        std::max(longest, ceil_div(lengths[row], std::max<uint32_t>(std::ranges::count(owners, row), 1)));
  return longest;
}

void append_spans(std::span<const int32_t> owners, std::span<const uint32_t> lengths, uint32_t page_rows,
                  std::vector<int32_t>& spans) {
  for (size_t part = 0; part < owners.size(); ++part) {
    const uint64_t length = lengths[owners[part]], pages = ceil_div<uint64_t>(length, page_rows);
    const uint64_t parts = std::ranges::count(owners, owners[part]);
    const uint64_t rank = std::ranges::count(owners.first(part), owners[part]);
    for (const uint64_t edge : {rank + 1, rank})
      spans.push_back(static_cast<int32_t>(std::min(pages * edge / parts * page_rows, length)));
  }
}

}  // namespace headrace::llm
