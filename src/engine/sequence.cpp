#include "engine/sequence.h"

#include <algorithm>
#include <iterator>

#include "isa/require.h"
#include "isa/scalar.h"

namespace headrace::llm {
namespace {

using Reuse = PagePool::Reuse;

/// A step that passes a multiple of this leaves a snapshot, if a block is spare.
constexpr uint32_t kSnapshotPeriod = 128;

/// A snapshot that saves fewer tokens than this is not worth the step that it adds to a prompt.
constexpr uint32_t kLeastSaved = 32;

}  // namespace

int32_t Sequence::kv_slot(CacheKind kind, uint32_t position) const {
  const uint32_t rows = pools_.page_rows();
  return pages_[kind].at(position / rows) * static_cast<int32_t>(rows) +
         static_cast<int32_t>(position % rows);
}

size_t Sequence::missing(CacheKind kind, uint32_t length) const {
  const size_t held = pages_[kind].size();
  return pools_.has(kind) ? std::max<size_t>(ceil_div(length, pools_.page_rows()), held) - held : 0;
}

void Sequence::add_missing(uint32_t length, ByKind<size_t>& sum) const {
  for (const CacheKind kind : kKvKinds) sum[kind] += missing(kind, length);
  sum[kRecurrent] += states_.missing();
}

uint32_t Sequence::most_length(const ByKind<size_t>& taken) const {
  uint64_t most = UINT32_MAX;
  for (const CacheKind kind : kKvKinds) {
    if (!pools_.has(kind)) continue;
    const size_t free = pools_[kind].free_pages();
    most = std::min(most, (pages_[kind].size() + free - std::min(free, taken[kind])) * pools_.page_rows());
  }
  return static_cast<uint32_t>(most);
}

void Sequence::reserve(uint32_t length) {
  require(length <= most_length({}),
          "a sequence of {} tokens needs more of the KV cache, which has room for {}", length,
          most_length({}));
  require(states_.missing() <= pools_[kRecurrent].free_pages(), "no block of recurrent state is free");
  for (const CacheKind kind : kKvKinds) take_pages(kind, length);
  states_.reserve();
}

void Sequence::take_pages(CacheKind kind, uint32_t length) {
  while (missing(kind, length) > 0) pages_[kind].push_back(pools_[kind].take());
}

/// The last page is freed first, and so evicted first, since it is of no use without those before it.
void Sequence::unreserve() {
  const uint32_t used = ceil_div(queued_length(), pools_.page_rows());
  for (const CacheKind kind : kKvKinds) {
    for (std::vector<int32_t>& pages = pages_[kind]; pages.size() > used; pages.pop_back()) {
      if (kind != kWindowed || pages.size() > behind_window_)
        give_back(kind, pages.size() - 1, Reuse::kLikely);
    }
  }
}

bool Sequence::has_history_of(const Sequence& other) const {
  if (pools_.has(kRecurrent) || queued_ != 0 || other.queued_ != 0 || length() != other.length())
    return false;
  if (length() == 0) return true;
  // The prefix cache shares whole pages, and gives each sequence a copy of the rest.
  const uint32_t whole = length() / pools_.page_rows(), rest = length() % pools_.page_rows();
  if (whole != 0 && behind_window_ == whole) return false;  // no page is left to show what came before
  const auto shares_pages = [&](CacheKind kind) {
    return !pools_.has(kind) || std::ranges::equal(pages(kind).first(whole), other.pages(kind).first(whole));
  };
  return adapter_ == other.adapter_ && is_long_ == other.is_long_ &&
         std::ranges::all_of(kKvKinds, shares_pages) &&
         std::ranges::equal(tokens().last(rest), other.tokens().last(rest));
}

void Sequence::truncate(uint32_t length) {
  if (length == 0) return clear();
  tokens_.resize(std::min(length, this->length()));
  ensure(path_.empty() && can_go_on() && pools_.first_in_window(length + 1) >= behind_window_,
         "a sequence goes back only to what it still has");
  unreserve();
}

/// A twin that was in use may have kept the page out of the prefix cache, and have left it since.
void Sequence::give_back(CacheKind kind, uint32_t page, Reuse reuse) {
  if (page + 1 < path_.size()) pools_[kind].add_to_prefix_cache(pages_[kind][page], path_[page + 1]);
  pools_[kind].give_back(pages_[kind][page], reuse);
}

void Sequence::append(std::span<const int32_t> tokens) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  unqueue(tokens.size());
}

void Sequence::settle() {
  if (!path_.empty()) {
    add_pages_to_prefix_cache();
    states_.settle(length(), std::bind_front(&Sequence::prefix_at, this));
  }
  if (!pools_.has(kWindowed)) return;
  for (; behind_window_ < pools_.first_in_window(length()); ++behind_window_) {
    give_back(kWindowed, behind_window_, is_near_mark(behind_window_) ? Reuse::kLikely : Reuse::kUnlikely);
    pages_[kWindowed][behind_window_] = pools_.unread_page();
  }
}

/// A page that is not full is added too. Its rows in the prefix cache are never written again.
void Sequence::add_pages_to_prefix_cache() {
  const uint32_t rows = pools_.page_rows();
  for (uint32_t page = path_.size() - 1; page * rows < length(); ++page) {
    const uint32_t count = std::min(rows, length() - page * rows);
    const std::shared_ptr<Prefix> prefix = path_[page]->child(tokens().subspan(size_t{page} * rows, count));
    for (const CacheKind kind : kKvKinds) {
      if (pools_.has(kind)) pools_[kind].add_to_prefix_cache(pages_[kind][page], prefix);
    }
    if (count == rows) path_.push_back(prefix);
  }
}

std::shared_ptr<Prefix> Sequence::prefix_at(uint32_t position) const {
  const uint32_t rest = position % pools_.page_rows();
  const std::shared_ptr<Prefix>& whole = path_[position / pools_.page_rows()];
  return rest == 0 ? whole : whole->child(tokens().subspan(position - rest, rest));
}

/// Whether the page is in the window of a mark, or next to it.
bool Sequence::is_near_mark(uint32_t page) const {
  return std::ranges::any_of(marks_, [&](uint32_t mark) {
    return page + 1 >= pools_.first_in_window(mark) && page <= mark / pools_.page_rows() + 1;
  });
}

ops::StateMove Sequence::move_state(uint32_t start, uint32_t end) {
  const ops::StateMove move = states_.move(start, end);
  take_snapshot_after(start, end);
  return move;
}

void Sequence::end_state_move(uint32_t start) {
  states_.arrive(length());
  take_snapshot_after(start, length());
}

/// If the step that takes these tokens ends where one is wanted.
void Sequence::take_snapshot_after(uint32_t start, uint32_t end) {
  if (marks_.contains(end)) {
    states_.keep_latest(Reuse::kLikely);
  } else if (!path_.empty() && start / kSnapshotPeriod != end / kSnapshotPeriod) {
    states_.keep_latest(Reuse::kUnlikely);
  }
}

std::optional<uint32_t> Sequence::reuse_prefix(std::span<const int32_t> tokens, uint32_t length,
                                               ByKind<size_t> margin, const CopyRows& copy) {
  ensure(path_.empty() && tokens_.empty(), "only an empty sequence reuses a prefix");
  Pages::Match match = pools_.find(is_long_ ? ~adapter_ : adapter_, tokens);
  const ByKind<uint32_t> reserved{length,
                                  std::min(length, std::max(match.length, pools_.window()) + kPastWindow)};
  behind_window_ = pools_.has(kWindowed) ? pools_.first_in_window(match.length) : 0;
  pages_[kWindowed].assign(behind_window_, pools_.unread_page());
  for (const CacheKind kind : kKvKinds) {
    for (std::vector<int32_t>& pages = pages_[kind];
         pools_.has(kind) && pages.size() + 1 < match.path.size();)
      pools_[kind].share(pages.emplace_back(match.path[pages.size() + 1]->pages[kind]));
    margin[kind] += missing(kind, reserved[kind]);
  }
  if (const Prefix* const end = match.ends[kRecurrent]) states_.resume(match.length, end->pages[kRecurrent]);
  margin[kRecurrent] += states_.missing();
  if (!pools_.has_free(margin)) {
    clear();
    return std::nullopt;
  }

  for (const CacheKind kind : kKvKinds) {
    if (const Prefix* const end = match.ends[kind])
      take_last_rows(kind, *end, match.length % pools_.page_rows(), copy);
    take_pages(kind, reserved[kind]);
  }
  states_.reserve();
  tokens_.assign(tokens.begin(), tokens.begin() + match.length);
  path_ = std::move(match.path);
  return match.known;
}

/// It goes on in the source's own page if no other sequence does, and if that loses no cached row.
void Sequence::take_last_rows(CacheKind kind, const Prefix& source, uint32_t rows, const CopyRows& copy) {
  const int32_t from = source.pages[kind];
  if (source.rows() == rows && pools_[kind].is_idle(from))
    return pools_[kind].share(pages_[kind].emplace_back(from));
  const int32_t to = pages_[kind].emplace_back(pools_[kind].take());
  if (to != from) copy(kind, from, to, rows);
}

void Sequence::mark(uint32_t position) {
  const auto later = marks_.upper_bound(position);
  const uint32_t earlier = std::max(queued_length(), later != marks_.begin() ? *std::prev(later) : 0);
  if (!pools_.has(kRecurrent) || position >= earlier + kLeastSaved) marks_.insert(position);
}

uint32_t Sequence::tokens_to_mark() const {
  const auto next = marks_.upper_bound(queued_length());
  return pools_.has(kRecurrent) && next != marks_.end() ? *next - queued_length() : UINT32_MAX;
}

void Sequence::release() {
  settle();
  if (!path_.empty()) states_.release(length(), std::bind_front(&Sequence::prefix_at, this));
  clear();
}

void Sequence::clear() {
  tokens_.clear();
  queued_ = 0;
  unreserve();
  behind_window_ = 0;
  states_.clear();
  path_.clear();
  marks_.clear();
}

void Sequence::pretend(uint32_t length) {
  clear();
  tokens_.resize(length);
  behind_window_ = pools_.has(kWindowed) ? pools_.first_in_window(length) : 0;
  pages_[kWindowed].assign(behind_window_, pools_.unread_page());
  reserve(length);
  if (pools_.has(kRecurrent) && length != 0) states_.move(0, length);
}

}  // namespace headrace::llm
