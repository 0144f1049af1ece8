// The shapes that compute µops work on: the tiles that they expect and the scratch that they need.
#pragma once

#include <cstdint>

#include "isa/layout.h"
#include "isa/uop.h"

namespace headrace {

constexpr uint32_t kMatvecMaxRows = 16;
constexpr uint32_t kMatvecTileRows = 8;
constexpr uint32_t kMatvecTileCols = 1024;

/// With `width`, no tile is wider than that.
HEADRACE_PORTABLE constexpr TileShape matvec_tile(uint32_t k, uint32_t width = kMatvecTileCols) {
  return {kMatvecTileRows, k < width ? round_up(k, kLineBytes / 2) : width};
}

/// The field `width`, which lies where a third operand would.
HEADRACE_PORTABLE uint32_t matvec_width(const ComputeFields& fields) {
  const auto width = bits_as<uint32_t>(fields.c);
  return width == 0 ? kMatvecTileCols : width;
}

/// A *plain* product has whole lines and at most 8 rows of x, and a GPU has faster loops for it.
HEADRACE_PORTABLE bool matvec_is_plain(const ComputeFields& fields) {
  return fields.rows <= 8 && fields.depth % (kLineBytes / 2) == 0;
}

/// A partial sum from each warp for each output of a block.
HEADRACE_PORTABLE uint32_t matvec_scratch_bytes(uint32_t rows, uint32_t block) {
  return kComputeWarps * rows * block * 4;
}

/// The ranks of a page, for `shrink` and for `expand`.
constexpr uint32_t kShrinkPageRanks = kMatvecTileRows, kExpandPageRanks = 16;
constexpr uint32_t kExpandMaxCols = 128, kExpandMaxParts = 16;

/// The field `parts`, which lies where a third operand would.
HEADRACE_PORTABLE uint32_t expand_parts(const ComputeFields& fields) { return bits_as<uint32_t>(fields.c); }

/// For a result that starts `phase` columns into a line.
HEADRACE_PORTABLE constexpr TileShape expand_tile(uint32_t phase, uint32_t cols) {
  return {kExpandPageRanks, round_up(phase + cols, kLineBytes / 2)};
}

constexpr uint32_t kRouteMaxExperts = 256;

/// Each row's weight for each expert.
HEADRACE_PORTABLE uint32_t route_scratch_bytes(uint32_t rows, uint32_t experts) { return rows * experts * 4; }

constexpr uint32_t kAttentionMaxHeads = 8;
constexpr uint32_t kAttentionMaxFresh = 16;

/// One page of one KV head: each row is a position's key and then its value.
HEADRACE_PORTABLE constexpr TileShape attention_tile(uint32_t head) {
  return {kTileBytes / (4 * head), 2 * head};
}

/// A head's result from a part of its keys: its output, the log of its sum of exp(score), and three zeros.
HEADRACE_PORTABLE constexpr uint32_t part_cols(uint32_t head) { return head + 4; }

/// From each warp for each head: an output, its largest score and its sum of weights, and padding.
HEADRACE_PORTABLE uint32_t attention_scratch_bytes(uint32_t heads, uint32_t head) {
  return kComputeWarps * heads * (head + 4) * 4;
}

/// A *panel* is the tile of the tensor cores: one line of 128 rows.
constexpr uint32_t kPanelRows = kTileBytes / kLineBytes;

HEADRACE_PORTABLE constexpr TileShape panel(DType dtype) {
  return {kPanelRows, kLineBytes / bytes_of(dtype)};
}

/// The panels of weights in each step of a matmul, which is one line of k.
HEADRACE_PORTABLE constexpr uint32_t weight_panels(const ProductFields& fields) {
  return fields.gated != 0 || fields.cols > kPanelRows ? 2 : 1;
}

constexpr uint32_t kBlockKeys = 64;

/// The keys or the values of one block and one KV head.
HEADRACE_PORTABLE constexpr TileShape key_block(uint32_t head) { return {kBlockKeys, head}; }

/// A step of a matmul's weights, if they are `transposed`.
HEADRACE_PORTABLE constexpr TileShape transposed_panel() { return {kLineBytes / 2, kPanelRows}; }

/// The first of the step's own keys that `attention_rows` takes, for queries from `row` on.
HEADRACE_PORTABLE constexpr uint32_t first_fresh_key(uint32_t row, uint32_t window) {
  return window == 0 || row < window ? 0 : (row + 1 - window) / kBlockKeys * kBlockKeys;
}

/// The field `top` of `deal`, which lies where a third operand would.
HEADRACE_PORTABLE uint32_t deal_top(const ComputeFields& fields) { return bits_as<uint32_t>(fields.c); }

/// The field `list` of `deal`.
enum class DealList : uint8_t { kTokens, kExperts, kRows };

constexpr uint32_t kDealMaxTokens = 4096, kChooseMaxTop = kLineBytes / 4;

/// The most slots of kPanelRows that any choices can take.
HEADRACE_PORTABLE uint32_t deal_slots(uint32_t tokens, uint32_t top, uint32_t experts) {
  const uint32_t loosest = (tokens * top + experts * (kPanelRows - 1)) / kPanelRows;
  const uint32_t fullest = experts * ceil_div(tokens, kPanelRows);
  return loosest < fullest ? loosest : fullest;
}

/// For each expert, a bit for each token and the number of its first slot; and the number of all slots.
HEADRACE_PORTABLE uint32_t deal_scratch_bytes(uint32_t tokens, uint32_t experts) {
  return ((ceil_div(tokens, 32U) + 1) * experts + 1) * 4;
}

constexpr uint32_t kRmsNormScratchBytes = kComputeWarps * 4;
constexpr uint32_t kSoftmaxScratchBytes = 2 * kComputeWarps * 4;

constexpr uint32_t kSampleTileCols = kTileBytes / 4;
constexpr uint32_t kSampleSettingsWords = 8;
constexpr uint32_t kSampleScratchBytes = 16 * 1024 + 256;  // a histogram, and a few words from each warp

HEADRACE_PORTABLE constexpr TileShape sample_tile(uint32_t cols) {
  return {1, cols < kSampleTileCols ? round_up(cols, kLineBytes / 4) : kSampleTileCols};
}

}  // namespace headrace
