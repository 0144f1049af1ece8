#include "engine/kv_splits.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "isa/address.h"
#include "models/drafters/draft_model.h"
#include "ops/attention_span/op.h"

namespace headrace::llm {
namespace {

/// Every merge reads all the splits, which bounds a crowded batch too.
constexpr uint32_t kMostSplits = 32, kLargestBatch = 64;

/// About the tiles that a Hopper core attends to in the time of the merge and its dependency.
constexpr uint32_t kLeastGain = 12;

/// The first cached position that the token after `length` others sees.
uint32_t first_seen(const KvGroup& group, uint32_t length) {
  return group.window != 0 && length >= group.window ? length + 1 - group.window : 0;
}

/// Of one KV head. A window counts the same wherever in a page it starts.
uint32_t tiles_seen(const KvGroup& group, uint32_t length) {
  const uint32_t head = ops::padded_head(group.head_dim);
  return ceil_div(length - first_seen(group, length), group.tile_rows()) * (head / ops::slice_cols(head));
}

/// The splits of a wide head have larger results, which take longer to store and to merge.
uint32_t least_gain(const SplitRule& rule, const KvGroup& group) {
  return rule.least_gain * (group.head_dim > ops::kSliceCols ? 2 : 1);
}

/// Gives each of `count` splits to the sequence whose own are longest.
std::vector<int32_t> shared_out(uint32_t count, const KvGroup& group, std::span<const uint32_t> lengths) {
  std::vector<int32_t> ids(lengths.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<uint32_t> owned(lengths.size(), 1);
  const auto longest = [&](int32_t id) { return ceil_div(tiles_seen(group, lengths[id]), owned[id]); };
  while (ids.size() < count) {
    ids.push_back(std::ranges::max(std::span(ids).first(lengths.size()), {}, longest));
    owned[ids.back()] += 1;
  }
  return ids;
}

/// The most of `size(length)` that one split has. Without any splits, each sequence is one.
uint32_t largest_share(std::span<const int32_t> ids, std::span<const uint32_t> lengths, const auto& size) {
  uint32_t largest = 0;
  for (int32_t id = 0; id < std::ssize(lengths); ++id)
    largest =
        std::max(largest, ceil_div(size(lengths[id]), std::max<uint32_t>(std::ranges::count(ids, id), 1)));
  return largest;
}

/// The tiles that splits take off the busiest core in a layer, less what they cost. In a crowded batch a core
/// has several KV heads, memory may be what limits it, and there are more rows to merge from more splits.
int64_t gain_of(const SplitRule& rule, const KvGroup& group, std::span<const int32_t> ids,
                std::span<const uint32_t> lengths) {
  const auto tiles = [&](uint32_t length) { return tiles_seen(group, length); };
  const int64_t whole = largest_share({}, lengths, tiles), split = largest_share(ids, lengths, tiles);
  if (group.window != 0 || ids.size() <= rule.splits) return whole - split - least_gain(rule, group);

  // One core alone reads about half as fast again as it does among all.
  const int64_t even = std::transform_reduce(lengths.begin(), lengths.end(), int64_t{0}, std::plus(), tiles) *
                       3 / 2 / rule.splits;
  const auto busiest = [&](int64_t longest, size_t count) {
    return std::max(longest * std::bit_ceil(ceil_div<uint32_t>(count, rule.splits)), even);
  };
  const int64_t rounds = ceil_div<uint32_t>(ids.size(), rule.splits);
  return busiest(whole, lengths.size()) - busiest(split, ids.size()) -
         rounds * rounds * least_gain(rule, group);
}

/// The rows whose heads attention_span can take at once. It needs whole groups of heads on each rank.
uint32_t most_together(const Config& config, const KvGroup& group, uint32_t ranks) {
  if (group.head_dim > ops::kSliceCols || group.kv_heads % ranks != 0) return 1;
  const uint32_t heads = std::max(group.layers.front() < config.layers ? config.heads : 0,
                                  group.layers.back() >= config.layers ? config.drafter->config.heads : 0);
  return std::max(ops::kSpanQueries / (heads / group.kv_heads), 1U);
}

/// Each run of `together` rows has as many splits. There are none if the sequences are short, or if they save
/// a core too few tiles. Their results are as large as those of wide heads.
std::vector<int32_t> shared_by_rows(const SplitRule& rule, std::span<const KvGroup> groups, uint32_t rows,
                                    uint32_t together, uint32_t longest) {
  const uint32_t cores = std::max(rule.splits, 1U), runs = rows / together, each = std::max(cores / runs, 1U);
  int64_t gain = 0;
  for (const KvGroup& group : groups) {
    if (group.window != 0) continue;
    const uint32_t tiles = tiles_seen(group, longest);
    if (tiles < rule.least_gain) continue;
    const int64_t saved = tiles * ceil_div(rows, cores) - ceil_div(tiles, each) * ceil_div(runs, cores);
    gain += std::ssize(group.layers) * (saved - int64_t{2} * rule.least_gain);
  }
  std::vector<int32_t> ids(gain > 0 ? runs * each : 0);
  for (size_t split = 0; split < ids.size(); ++split)
    ids[split] = static_cast<int32_t>(split / each * together);
  return ids;
}

}  // namespace

SplitRule split_rule(const Config& config, const Machine& machine) {
  SplitRule rule{.splits = kMostSplits,
                 .least_gain = kLeastGain,
                 .window_splits = kMostSplits,
                 .most_together = ops::kAttentionMaxFresh};
  for (const KvGroup& group : kv_groups(config)) {
    uint32_t& splits = group.window != 0 ? rule.window_splits : rule.splits;
    // One core is left to append to the cache.
    splits = std::min(splits, (machine.cores_per_rank() - 1) / ceil_div(group.kv_heads, machine.ranks));
    if (group.window == 0)
      rule.most_together = std::min(rule.most_together, most_together(config, group, machine.ranks));
  }
  constexpr uint32_t kFewestWorthAdding = 8;
  rule.largest_batch = rule.splits >= kFewestWorthAdding ? kLargestBatch : 0;
  return rule;
}

StepShape Splits::shape(uint32_t sequences, uint32_t span) const {
  return {.sequences = sequences,
          .kv_splits = static_cast<uint32_t>(full.size()),
          .window_splits = static_cast<uint32_t>(windowed.size()),
          .span = span,
          .together = together};
}

Splits assign_splits(const SplitRule& rule, std::span<const KvGroup> groups,
                     std::span<const uint32_t> lengths) {
  Splits splits;
  for (const KvGroup& group : groups) {
    uint32_t count = group.window != 0 ? rule.window_splits : rule.splits;
    if (group.window == 0 && count != 0 && count <= lengths.size() && lengths.size() <= rule.largest_batch)
      count += lengths.size();
    const uint32_t most = tiles_seen(group, INT32_MAX);  // a short window bounds a layer's work already
    if (count > lengths.size() && most - ceil_div(most, count) >= least_gain(rule, group))
      (group.window != 0 ? splits.windowed : splits.full) = shared_out(count, group, lengths);
  }
  int64_t gain = 0;
  for (const KvGroup& group : groups) {
    if (!splits.of(group).empty())
      gain += std::ssize(group.layers) * gain_of(rule, group, splits.of(group), lengths);
  }
  return gain >= 0 ? splits : Splits{};
}

Splits round_splits(const SplitRule& rule, std::span<const KvGroup> groups, uint32_t sequences, uint32_t span,
                    uint32_t longest) {
  const uint32_t rows = sequences * span;
  uint32_t together = std::min(span, rule.most_together);
  while (span % together != 0) together -= 1;

  // Splits of single rows go round the rows.
  SplitRule by_row = rule;
  by_row.largest_batch = 0;
  if (together > 1) by_row.splits = 0;
  Splits splits = assign_splits(by_row, groups, std::vector(rows, longest));
  for (std::vector<int32_t>* ids : {&splits.full, &splits.windowed}) {
    for (size_t split = 0; split < ids->size(); ++split) (*ids)[split] = static_cast<int32_t>(split % rows);
  }
  if (together == 1) return splits;
  splits.full = shared_by_rows(rule, groups, rows, together, longest);
  if (!splits.full.empty()) splits.together = together;
  return splits;
}

uint32_t longest_split(const Splits& splits, std::span<const uint32_t> lengths) {
  if (splits.together > 1)
    return ceil_div<uint32_t>(std::ranges::max(lengths), std::ranges::count(splits.full, 0));
  return largest_share(splits.full.empty() ? splits.windowed : splits.full, lengths, std::identity());
}

void append_spans(const Splits& splits, const KvGroup& group, std::span<const uint32_t> lengths,
                  std::vector<int32_t>& spans, uint32_t span) {
  const std::span<const int32_t> ids = splits.of(group);
  for (size_t split = 0; split < ids.size(); ++split) {
    const uint32_t position = lengths[ids[split]], cached = position - ids[split] % span;
    const auto last = static_cast<int32_t>(cached),
               first = static_cast<int32_t>(std::min(first_seen(group, position), cached));
    const PageRange pages = pages_of(first, last, group.tile_rows());
    const int64_t count = std::ranges::count(ids, ids[split]),
                  index = std::ranges::count(ids.first(split), ids[split]);
    for (const int64_t edge : {index + 1, index}) {
      const int64_t page = pages.first + pages.count * edge / count;
      spans.push_back(static_cast<int32_t>(std::clamp<int64_t>(page * group.tile_rows(), first, last)));
    }
  }
}

}  // namespace headrace::llm
