#include "engine/batch.h"

#include <algorithm>

#include "isa/require.h"

namespace headrace::llm {
namespace {

/// The spans of the tiles, as ops::Segments has them.
std::vector<int32_t> spans_of(const StepShape& shape, std::span<const Segment> segments,
                              const Placement& placement, std::vector<const Sequence*>& of_tiles) {
  std::vector<int32_t> spans;
  const auto add_tiles = [&](uint32_t end, const Sequence* sequence, uint32_t start) {
    while (of_tiles.size() < end) {
      of_tiles.push_back(sequence);
      spans.push_back(sequence != nullptr ? static_cast<int32_t>(sequence->length()) : 0);
      spans.push_back(static_cast<int32_t>(start));
    }
  };
  const uint32_t never = shape.tiles() * kPanelRows;
  add_tiles(placement.singles / kPanelRows, nullptr, never);
  for (size_t i = placement.singles; i < segments.size(); ++i) {
    const uint32_t start = placement.first_rows[i];
    add_tiles(ceil_div<uint32_t>(start + segments[i].tokens.size(), kPanelRows), segments[i].sequence, start);
  }
  add_tiles(shape.tiles(), nullptr, never);
  return spans;
}

}  // namespace

Placement::Placement(std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    const bool follows_singles = first_rows.size() == singles;
    const auto count = static_cast<uint32_t>(segment.tokens.size());
    ensure(count > 0 && segment.sampled <= count, "a segment has tokens, and samples only those");
    first_rows.push_back(follows_singles ? rows : round_up(rows, kPanelRows));
    if (follows_singles && count == 1) singles += 1;
    rows = first_rows.back() + count;
    tokens += count;
    sampled += segment.sampled;
  }
}

std::vector<Segment> cut_to_fit(std::span<const Segment> segments, uint32_t rows) {
  const Placement placement(segments);
  std::vector<Segment> fitting;
  uint32_t samples_left = std::min(rows, kMaxBatch);
  for (size_t i = 0; i < segments.size() && placement.first_rows[i] < rows; ++i) {
    const auto whole = static_cast<uint32_t>(segments[i].tokens.size()),
               unsampled = whole - segments[i].sampled;
    const uint32_t count = std::min({whole, rows - placement.first_rows[i], unsampled + samples_left});
    if (count == 0) break;
    Segment& own = fitting.emplace_back(segments[i]);
    own.tokens = own.tokens.first(count);
    own.sampled = count - std::min(count, unsampled);
    samples_left -= own.sampled;
    if (count < whole) break;
  }
  return fitting;
}

PageTable::PageTable(std::span<const Sequence* const> sequences) {
  for (const Sequence* sequence : sequences) {
    if (sequence != nullptr) cols = std::max<uint32_t>(cols, sequence->pages().size());
  }
  pages.resize(sequences.size() * cols, PagePool::kNullPage);
  for (size_t row = 0; row < sequences.size(); ++row) {
    if (sequences[row] != nullptr) std::ranges::copy(sequences[row]->pages(), &pages[row * cols]);
  }
}

MixedTables::MixedTables(const StepShape& shape, std::span<const Segment> segments, PagePool& pool)
    : settings(shape.sequences, ops::no_draw()), of_rows(shape.rows()) {
  using namespace tensors;
  const Placement placement(segments);
  ensure(placement.rows <= shape.rows() && std::max(placement.singles, placement.sampled) <= shape.sequences,
         "the segments fit the step");
  const auto table = [&](const char* name, uint32_t size) {
    return std::span(tables[name] = std::vector<int32_t>(size));
  };
  const std::span tokens = table(kTokens, shape.rows()), positions = table(kPositions, shape.rows()),
                  slots = table(kKvSlots, shape.rows()), lengths = table(kLengths, shape.sequences),
                  sampled_rows = table(kSampledRows, shape.sequences),
                  sampled_positions = table(kSampledPositions, shape.sequences);

  uint32_t sampled = 0;
  for (size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    uint32_t row = placement.first_rows[i], position = segment.sequence->length();
    if (i < placement.singles) {
      lengths[row] = static_cast<int32_t>(position);
      of_singles.push_back(segment.sequence);
    }
    for (const int32_t token : segment.tokens) {
      tokens[row] = token;
      positions[row] = static_cast<int32_t>(position);
      slots[row] = segment.sequence->kv_slot(position++);
      of_rows[row++] = segment.sequence;
    }
    for (uint32_t own = row - segment.sampled; own < row; ++own, ++sampled) {
      sampled_rows[sampled] = static_cast<int32_t>(own);
      sampled_positions[sampled] = positions[own];
      settings[sampled] = segment.settings;
    }
  }

  // A NaN in a padding row would spoil the chunk before it, so padding repeats a token of that chunk.
  std::vector<int32_t> spare = pool.padding_slots(shape.rows() - placement.tokens);
  for (uint32_t row = 1; row < shape.rows(); ++row) {
    if (of_rows[row] != nullptr) continue;
    tokens[row] = tokens[row - 1];
    slots[row] = spare.back();
    spare.pop_back();
  }
  tables[kTileSpans] = spans_of(shape, segments, placement, of_tiles);
}

}  // namespace headrace::llm
