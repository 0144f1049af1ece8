// What the cache holds of one sequence of tokens. No device is involved.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "engine/pages.h"
#include "engine/state_blocks.h"

namespace headrace::llm {

/// The tokens that have gone through the model, and the pages that hold them or are reserved for those to
/// come. A token is appended only once its step has completed.
class Sequence {
 public:
  using CopyRows = std::function<void(CacheKind kind, int32_t from_page, int32_t to_page, uint32_t rows)>;

  /// `adapter` is the id of the adapter that its tokens go through, or 0.
  explicit Sequence(Pages& pages, uint64_t adapter = 0)
      : pools_(pages), adapter_(adapter), states_(pages[kRecurrent]) {}
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() { clear(); }

  uint64_t adapter() const { return adapter_; }
  uint32_t length() const { return static_cast<uint32_t>(tokens_.size()); }
  /// The length that it will have once the mixed steps that are queued have completed.
  uint32_t queued_length() const { return length() + queued_; }
  std::span<const int32_t> tokens() const { return tokens_; }
  /// Behind a window, they are Pages::unread_page().
  std::span<const int32_t> pages(CacheKind kind) const { return pages_[kind]; }
  /// The row of the cache for a reserved position.
  int32_t kv_slot(CacheKind kind, uint32_t position) const;

  /// Whether the cache holds the same for both, so that their next chunks can attend to one copy of it.
  bool has_history_of(const Sequence& other) const;

  /// Under LongRoPE, every key of a sequence depends on whether that is longer than the model's original
  /// context. This chooses the frequencies of an empty sequence that is to have this many tokens.
  void choose_rope(size_t length) { is_long_ = length > pools_.short_context(); }
  bool is_long() const { return is_long_; }
  /// How many more tokens it can take with its frequencies. After those it must start again.
  uint32_t rope_room() const { return (is_long_ ? UINT32_MAX : pools_.short_context()) - queued_length(); }

  /// Adds to `sum` the pages and blocks that it lacks for `length` positions in all.
  void add_missing(uint32_t length, ByKind<size_t>& sum) const;
  /// The most positions that it could have, if others first took these pages.
  uint32_t most_length(const ByKind<size_t>& taken) const;
  /// Takes what it lacks. Throws InputError if too little is free.
  void reserve(uint32_t length);
  /// Gives back the pages that hold no token.
  void unreserve();
  /// Forgets all but the first `length` tokens. It must still have their window and their state, and must not
  /// have come from reuse_prefix().
  void truncate(uint32_t length);

  /// Notes a mixed step that takes this many more tokens, or that the last of those will not be appended.
  void queue(uint32_t count) { queued_ += count; }
  void unqueue(uint32_t count) { queued_ -= std::min(queued_, count); }
  void append(int32_t token) { append({&token, 1}); }
  void append(std::span<const int32_t> tokens);
  /// After steps have completed, it adds what they computed to the prefix cache if it came from
  /// reuse_prefix(). It also gives back the pages behind its window.
  void settle();

  /// For a step that takes the tokens [start, end) of a recurrent model, and is about to be queued.
  ops::StateMove move_state(uint32_t start, uint32_t end);
  /// The same in two parts, for a step that goes on from its length by a number of tokens that only the
  /// device knows. Call the second once all of those are appended. Without it the state is lost.
  ops::StateMove begin_state_move() { return states_.move(length(), StateBlocks::kUnknownEnd); }
  void end_state_move(uint32_t start);
  int32_t state_block() const { return states_.block_at(length()); }
  /// False if a step that was cancelled has overwritten its recurrent state.
  bool can_go_on() const { return states_.has(queued_length()); }
  /// Lets a step be taken again even if the model is recurrent.
  void make_repeatable() { states_.make_repeatable(); }

  /// Gives an empty sequence as many of `tokens` as the prefix cache has, and reserves `length` positions,
  /// which are more. Windowed layers reserve a window and kPastWindow more. Returns Pages::Match::known. If
  /// that would not leave `margin` free, the sequence stays empty and nothing is returned.
  std::optional<uint32_t> reuse_prefix(std::span<const int32_t> tokens, uint32_t length,
                                       ByKind<size_t> margin, const CopyRows& copy);
  /// Notes that another sequence is likely to part from this one after `position` tokens. The prefix cache
  /// will then keep the window and the state of that place.
  void mark(uint32_t position);
  /// The most tokens of its next step. A snapshot can be taken only where a step ends.
  uint32_t tokens_to_mark() const;

  /// Becomes empty, and leaves all that it has in the prefix cache.
  void release();
  void clear();
  /// For timing steps: it gets this length, with whatever the cache happens to hold.
  void pretend(uint32_t length);

 private:
  size_t missing(CacheKind kind, uint32_t length) const;
  void take_pages(CacheKind kind, uint32_t length);
  void take_last_rows(CacheKind kind, const Prefix& source, uint32_t rows, const CopyRows& copy);
  void give_back(CacheKind kind, uint32_t page, PagePool::Reuse reuse);
  std::shared_ptr<Prefix> prefix_at(uint32_t position) const;
  void add_pages_to_prefix_cache();
  void take_snapshot_after(uint32_t start, uint32_t end);
  bool is_near_mark(uint32_t page) const;

  Pages& pools_;
  uint64_t adapter_;
  bool is_long_ = false;
  std::vector<int32_t> tokens_;
  uint32_t queued_ = 0;
  std::array<std::vector<int32_t>, kKvKinds.size()> pages_;
  uint32_t behind_window_ = 0;  // the leading pages of windowed layers, which it has given back
  StateBlocks states_;
  std::vector<std::shared_ptr<Prefix>> path_;  // as in Pages::Match; empty if it ignores the prefix cache
  std::set<uint32_t> marks_;
};

}  // namespace headrace::llm
