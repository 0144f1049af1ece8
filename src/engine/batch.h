// What is in a step: its segments, the rows that they take, and the tables that say so. No device is
// involved.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/sequence.h"
#include "models/step.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// The next tokens of one sequence.
struct Segment {
  Sequence* sequence = nullptr;
  std::span<const int32_t> tokens;  // at least one, and not yet in the sequence
  uint32_t sampled = 1;             // how many of its last rows draw a token
  ops::SampleSettings settings;
  std::vector<float>* logits = nullptr;  // if given, the logits of each sampled row are appended to it
  uint32_t most_steps = UINT32_MAX;      // of a run of decode steps, which feed it what it draws
  bool takes_draw = false;  // its one token is not known yet, but is drawn by the mixed step before

  /// The length that its sequence will have.
  uint32_t end() const { return sequence->queued_length() + static_cast<uint32_t>(tokens.size()); }
  /// Keeps no more than its first `count` tokens.
  void cut(size_t count);
};

/// The leading segments of one token are the step's *singles*, and have a row each. The others are *chunks*.
/// The first chunk follows the singles, and each later one starts at next_chunk_row().
struct Placement {
  explicit Placement(std::span<const Segment> segments);

  std::vector<uint32_t> first_rows;  // of each segment
  uint32_t singles = 0;
  uint32_t rows = 0;  // up to the end of the last segment
  uint32_t tokens = 0, sampled = 0;
};

/// Where a chunk of `next` starts, after one of `before` that ends at row `end`. It shares that chunk's tile
/// of kPanelRows rows if they have one history, as new prompts do, and those that follow the same cached
/// prefix.
uint32_t next_chunk_row(uint32_t end, const Sequence& before, const Sequence& next);

/// Adds a row to tensors::kPreviousSlots, if the model has that table. Position 0 takes no hidden state from
/// the cache, and needs no sequence.
void add_previous_slot(const Pages& pages, const Sequence* sequence, uint32_t position, Tables& tables);

/// The table tensors::kRopeSets, for rows with these sequences or with none.
std::vector<int32_t> rope_sets(std::span<const Sequence* const> of_rows);

/// The first segments, as far as they fit a step of this many rows and its sampled rows. The last may be cut.
std::vector<Segment> cut_to_fit(std::span<const Segment> segments, uint32_t rows,
                                uint32_t most_sampled = kMaxBatch);

/// The first segments, as far as there are pages for them. The last may be cut, but not to nothing.
std::vector<Segment> cut_to_pages(std::span<const Segment> segments);

/// A group's tiles of a sequence for each row, of which only the first `cols` columns are in use.
struct PageTable {
  /// A row with no sequence has the null page.
  PageTable(const KvGroup& group, uint32_t page_rows, std::span<const Sequence* const> sequences,
            uint32_t least_cols = 1);

  uint32_t cols;
  std::vector<int32_t> pages;
};

/// What the host writes for a mixed step.
struct MixedTables {
  /// The segments' positions must be reserved. The padding rows write to pages that no sequence has. It moves
  /// the sequences' recurrent states on, so the step must then be queued.
  MixedTables(std::span<const KvGroup> groups, const StepShape& shape, std::span<const Segment> segments,
              Pages& pages);

  Tables tables;
  std::vector<ops::SampleSettings> settings;
  std::vector<const Sequence*> of_singles, of_tiles, of_rows;
};

}  // namespace headrace::llm
