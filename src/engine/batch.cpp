#include "engine/batch.h"

#include <algorithm>

#include "isa/require.h"
#include "models/drafters/pass.h"

namespace headrace::llm {
namespace {

/// The spans of the tiles, as ops::Segments has them.
std::vector<int32_t> spans_of(const StepShape& shape, std::span<const Segment> segments,
                              const Placement& placement, std::vector<const Sequence*>& of_tiles) {
  std::vector<int32_t> spans;
  const auto add_tiles = [&](uint32_t end, const Sequence* sequence, uint32_t start) {
    while (of_tiles.size() < end) {
      of_tiles.push_back(sequence);
      spans.push_back(sequence != nullptr ? static_cast<int32_t>(sequence->queued_length()) : 0);
      spans.push_back(static_cast<int32_t>(start));
      spans.push_back(0);
    }
  };
  const uint32_t never = shape.tiles() * kPanelRows;
  add_tiles(placement.singles / kPanelRows, nullptr, never);
  for (size_t i = placement.singles; i < segments.size(); ++i) {
    const uint32_t start = placement.first_rows[i];
    if (const uint32_t tile = start / kPanelRows; tile < of_tiles.size())
      spans[tile * ops::kSpanColumns + ops::kSpanBreaks] |= 1 << start % kPanelRows / ops::kBreakRows;
    add_tiles(ceil_div<uint32_t>(start + segments[i].tokens.size(), kPanelRows), segments[i].sequence, start);
  }
  add_tiles(shape.tiles(), nullptr, never);
  return spans;
}

/// The rows of the cache that a step's rows write.
std::vector<int32_t> slots_of(CacheKind kind, std::span<const Sequence* const> of_rows,
                              std::span<const int32_t> positions, Pages& pages) {
  const std::vector<int32_t> spare = pages.padding_slots(kind, std::ranges::count(of_rows, nullptr));
  std::vector<int32_t> slots(of_rows.size());
  for (size_t row = 0, padding = 0; row < slots.size(); ++row)
    slots[row] = of_rows[row] != nullptr ? of_rows[row]->kv_slot(kind, positions[row]) : spare[padding++];
  return slots;
}

void add_state_tables(const StepShape& shape, std::span<const Segment> segments, const Placement& placement,
                      Tables& tables) {
  ops::StateTables state(shape.sequences, shape.tiles());
  for (size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    const ops::StateMove move =
        segment.sequence->move_state(segment.sequence->queued_length(), segment.end());
    if (i < placement.singles) {
      state.add_single(move);
    } else {
      state.add_chunk(placement.first_rows[i], placement.first_rows[i] + segment.tokens.size(), move);
    }
  }
  tables[tensors::kStateReads] = std::move(state.reads);
  tables[tensors::kStateWrites] = std::move(state.writes);
  tables[tensors::kStateSingles] = std::move(state.singles);
  tables[tensors::kStateSpans] = std::move(state.spans);
}

}  // namespace

void Segment::cut(size_t count) {
  count = std::min(count, tokens.size());
  sampled -= std::min<size_t>(sampled, tokens.size() - count);
  tokens = tokens.first(count);
}

Placement::Placement(std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    const bool follows_singles = first_rows.size() == singles;
    const auto count = static_cast<uint32_t>(segment.tokens.size());
    ensure(count > 0 && segment.sampled <= count, "a segment has tokens, and samples only those");
    first_rows.push_back(
        follows_singles ? rows
                        : next_chunk_row(rows, *segments[first_rows.size() - 1].sequence, *segment.sequence));
    if (follows_singles && count == 1) singles += 1;
    rows = first_rows.back() + count;
    tokens += count;
    sampled += segment.sampled;
  }
}

uint32_t next_chunk_row(uint32_t end, const Sequence& before, const Sequence& next) {
  return round_up(end, next.has_history_of(before) ? ops::kBreakRows : kPanelRows);
}

void add_previous_slot(const Pages& pages, const Sequence* sequence, uint32_t position, Tables& tables) {
  const std::optional<CacheKind> kind = pages.hidden_kind();
  if (!kind) return;
  tables[tensors::kPreviousSlots].push_back(position == 0 ? pages.no_hidden_slot()
                                                          : sequence->kv_slot(*kind, position - 1));
}

std::vector<int32_t> rope_sets(std::span<const Sequence* const> of_rows) {
  std::vector<int32_t> sets(of_rows.size());
  std::ranges::transform(of_rows, sets.begin(),
                         [](const Sequence* own) { return own != nullptr && own->is_long() ? 1 : 0; });
  return sets;
}

std::vector<Segment> cut_to_fit(std::span<const Segment> segments, uint32_t rows, uint32_t most_sampled) {
  const Placement placement(segments);
  std::vector<Segment> fitting;
  uint32_t samples_left = std::min(rows, most_sampled);
  for (size_t i = 0; i < segments.size() && placement.first_rows[i] < rows; ++i) {
    const auto whole = static_cast<uint32_t>(segments[i].tokens.size()),
               unsampled = whole - segments[i].sampled;
    const uint32_t count = std::min({whole, rows - placement.first_rows[i], unsampled + samples_left});
    if (count == 0) break;
    Segment& own = fitting.emplace_back(segments[i]);
    own.cut(count);
    samples_left -= own.sampled;
    if (count < whole) break;
  }
  return fitting;
}

std::vector<Segment> cut_to_pages(std::span<const Segment> segments) {
  std::vector<Segment> fitting;
  ByKind<size_t> taken{};
  for (const Segment& segment : segments) {
    const Sequence& sequence = *segment.sequence;
    const uint32_t room = sequence.most_length(taken) - sequence.queued_length();
    if (room == 0 && !fitting.empty()) break;
    fitting.emplace_back(segment).cut(std::max(room, 1U));
    sequence.add_missing(fitting.back().end(), taken);
  }
  return fitting;
}

PageTable::PageTable(const KvGroup& group, uint32_t page_rows, std::span<const Sequence* const> sequences,
                     uint32_t least_cols)
    : cols(least_cols) {
  const auto tiles = static_cast<int32_t>(page_rows / group.tile_rows());  // in a page
  const CacheKind kind = kind_of(group);
  for (const Sequence* sequence : sequences) {
    if (sequence != nullptr) cols = std::max<uint32_t>(cols, sequence->pages(kind).size() * tiles);
  }
  pages.resize(sequences.size() * cols, Pages::kNullPage);
  for (size_t row = 0; row < sequences.size(); ++row) {
    if (sequences[row] == nullptr) continue;
    int32_t* next = &pages[row * cols];
    for (const int32_t page : sequences[row]->pages(kind)) {
      for (int32_t tile = 0; tile < tiles; ++tile) *next++ = page * tiles + tile;
    }
  }
}

MixedTables::MixedTables(std::span<const KvGroup> groups, const StepShape& shape,
                         std::span<const Segment> segments, Pages& pages)
    : settings(shape.sequences, ops::no_draw()), of_rows(shape.rows()) {
  using namespace tensors;
  const Placement placement(segments);
  ensure(placement.rows <= shape.rows() && std::max(placement.singles, placement.sampled) <= shape.sequences,
         "the segments fit the step");
  const auto table = [&](const char* name, uint32_t size) {
    return std::span(tables[name] = std::vector<int32_t>(size));
  };
  const std::span tokens = table(kTokens, shape.rows()), positions = table(kPositions, shape.rows()),
                  lengths = table(kLengths, shape.sequences),
                  sampled_rows = table(kSampledRows, shape.sequences),
                  sampled_positions = table(kSampledPositions, shape.sequences);

  uint32_t sampled = 0;
  for (size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    uint32_t row = placement.first_rows[i], position = segment.sequence->queued_length();
    if (i < placement.singles) {
      lengths[row] = static_cast<int32_t>(position);
      of_singles.push_back(segment.sequence);
    }
    for (const int32_t token : segment.tokens) {
      tokens[row] = token;
      positions[row] = static_cast<int32_t>(position++);
      of_rows[row++] = segment.sequence;
    }
    for (uint32_t own = row - segment.sampled; own < row; ++own, ++sampled) {
      sampled_rows[sampled] = static_cast<int32_t>(own);
      sampled_positions[sampled] = positions[own];
      settings[sampled] = segment.settings;
    }
  }

  // A NaN in a padding row would spoil the chunk before it, so padding repeats a token of that chunk.
  for (uint32_t row = 1; row < shape.rows(); ++row) {
    if (of_rows[row] == nullptr) tokens[row] = tokens[row - 1];
  }
  for (const KvGroup& group : groups)
    tables[group.name(kKvSlots)] = slots_of(kind_of(group), of_rows, positions, pages);
  if (pages.has(kRecurrent)) add_state_tables(shape, segments, placement, tables);
  for (uint32_t row = 0; row < shape.rows(); ++row) {
    const bool is_first = row == 0 || of_rows[row] != of_rows[row - 1];
    add_previous_slot(pages, of_rows[row], is_first ? positions[row] : 0, tables);
  }
  if (pages.has_long_rope()) tables[kRopeSets] = rope_sets(of_rows);
  tables[kTileSpans] = spans_of(shape, segments, placement, of_tiles);
}

}  // namespace headrace::llm
