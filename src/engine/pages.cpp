#include "engine/pages.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "isa/require.h"
#include "isa/scalar.h"

namespace headrace::llm {

PagePool::PagePool(uint32_t pages, uint32_t page_rows, uint32_t null_pages)
    : page_rows_(page_rows), null_pages_(null_pages), states_(pages) {
  for (uint32_t page = pages; page > null_pages; --page) blank_.push_back(static_cast<int32_t>(page - 1));
}

std::vector<int32_t> PagePool::padding_slots(uint32_t count) {
  std::vector<int32_t> slots(std::min(count, null_slots()));
  std::iota(slots.begin(), slots.end(), 0);
  const auto pages = ceil_div<uint32_t>(count - slots.size(), page_rows_);
  ensure(pages <= free_pages(), "the padding rows have room");
  while (blank_.size() < pages) evict(idle_.begin()->second);
  for (const int32_t page : std::span(blank_).last(pages)) {
    for (uint32_t row = 0; row < page_rows_; ++row)
      slots.push_back(static_cast<int32_t>(page * page_rows_ + row));
  }
  slots.resize(count);
  return slots;
}

int32_t PagePool::take() {
  ensure(free_pages() > 0, "a page is free");
  if (blank_.empty()) evict(idle_.begin()->second);
  const int32_t page = blank_.back();
  blank_.pop_back();
  states_[page].users = 1;
  return page;
}

void PagePool::share(int32_t page) {
  if (states_[page].users++ == 0) idle_.erase({states_[page].idle_since, page});
}

void PagePool::give_back(int32_t page) {
  if (--states_[page].users != 0) return;
  if (states_[page].entry) {
    states_[page].idle_since = ++clock_;
    idle_.emplace(clock_, page);
  } else {
    blank_.push_back(page);
  }
}

PagePool::Prefix PagePool::add_to_prefix_cache(int32_t page, Prefix prefix, std::span<const int32_t> tokens) {
  Index::key_type key(prefix, std::vector(tokens.begin(), tokens.end()));
  // Pages with equal content get the same successors, so that evicting one of them loses none of those.
  // An idle duplicate only takes up room.
  const auto duplicate = index_.find(key);
  states_[page].next = duplicate == index_.end() ? ++clock_ : states_[duplicate->second].next;
  if (duplicate != index_.end() && states_[duplicate->second].users == 0) evict(duplicate->second);
  states_[page].entry = index_.emplace(std::move(key), page);
  return states_[page].next;
}

PagePool::Match PagePool::find(Prefix prefix, std::span<const int32_t> tokens) const {
  tokens = tokens.first(std::min<size_t>(tokens.size(), page_rows_));
  Match best;
  const auto consider = [&](const Index::value_type& entry) {
    const auto& [key, page] = entry;
    const auto rows = static_cast<uint32_t>(std::ranges::mismatch(tokens, key.second).in1 - tokens.begin());
    if (key.first == prefix && rows > best.rows) best = {page, rows, states_[page].next};
  };
  // In sorted order, the longest common prefix is with a neighbour.
  const auto after = index_.upper_bound({prefix, {tokens.begin(), tokens.end()}});
  if (after != index_.begin()) consider(*std::prev(after));
  if (after != index_.end()) consider(*after);
  return best;
}

int32_t PagePool::branch(const Match& match) {
  const Page& page = states_[match.page];
  if (page.users == 0 && (*page.entry)->first.second.size() == match.rows) evict(match.page);
  return take();
}

void PagePool::clear_prefix_cache() {
  while (!index_.empty()) evict(index_.begin()->second);
}

void PagePool::evict(int32_t page) {
  index_.erase(*std::exchange(states_[page].entry, std::nullopt));
  if (states_[page].users != 0) return;
  idle_.erase({states_[page].idle_since, page});
  blank_.push_back(page);
}

int32_t Sequence::kv_slot(uint32_t position) const {
  const uint32_t rows = pool_.page_rows();
  return pages_.at(position / rows) * static_cast<int32_t>(rows) + static_cast<int32_t>(position % rows);
}

size_t Sequence::missing_pages(uint32_t length) const {
  return std::max<size_t>(ceil_div(length, pool_.page_rows()), pages_.size()) - pages_.size();
}

void Sequence::reserve(uint32_t length) {
  require(missing_pages(length) <= pool_.free_pages(),
          "a sequence of {} tokens needs {} pages of the KV cache, but can have {}", length,
          pages_.size() + missing_pages(length), pages_.size() + pool_.free_pages());
  while (missing_pages(length) > 0) pages_.push_back(pool_.take());
}

void Sequence::truncate(uint32_t length) {
  if (length == 0) {
    cached_ = 0;
    prefix_ = adapter_;
  }
  ensure(length >= cached_, "no page in the prefix cache is written again");
  tokens_.resize(std::min(length, this->length()));
  // The last page is freed first, and so evicted first, since it is of no use without those before it.
  while (pages_.size() > ceil_div(this->length(), pool_.page_rows())) {
    pool_.give_back(pages_.back());
    pages_.pop_back();
  }
}

bool Sequence::reuse_prefix(std::span<const int32_t> tokens, uint32_t length, size_t margin,
                            const CopyRows& copy) {
  ensure(pages_.empty(), "only an empty sequence reuses a prefix");
  PagePool::Match match = pool_.find(prefix_, tokens);
  for (; match.rows == pool_.page_rows(); match = pool_.find(prefix_, tokens.subspan(cached_))) {
    pool_.share(match.page);
    pages_.push_back(match.page);
    prefix_ = match.next;
    cached_ += match.rows;
  }
  if (missing_pages(length) + margin > pool_.free_pages()) {
    truncate(0);
    return false;
  }
  if (match.rows > 0) {
    pages_.push_back(pool_.branch(match));
    if (pages_.back() != match.page) copy(match.page, pages_.back(), match.rows);
  }
  tokens_.assign(tokens.begin(), tokens.begin() + cached_ + match.rows);
  reserve(length);
  return true;
}

void Sequence::reuse_last_page(const Sequence& other, std::span<const int32_t> tokens, const CopyRows& copy) {
  if (other.prefix_ != prefix_ || other.cached_ != cached_) return;
  const std::span<const int32_t> wanted = tokens.subspan(cached_), there = other.tokens().subspan(cached_);
  const auto rows =
      std::min<uint32_t>(std::ranges::mismatch(wanted, there).in1 - wanted.begin(), pool_.page_rows());
  if (cached_ + rows <= length()) return;
  const uint32_t page = cached_ / pool_.page_rows();
  copy(other.pages_[page], pages_[page], rows);
  tokens_.assign(tokens.begin(), tokens.begin() + cached_ + rows);
}

void Sequence::cache_full_pages() {
  for (const uint32_t rows = pool_.page_rows(); cached_ + rows <= length(); cached_ += rows)
    prefix_ = pool_.add_to_prefix_cache(pages_[cached_ / rows], prefix_, tokens().subspan(cached_, rows));
}

void Sequence::release() {
  cache_full_pages();
  if (cached_ < length())
    pool_.add_to_prefix_cache(pages_[cached_ / pool_.page_rows()], prefix_, tokens().subspan(cached_));
  truncate(0);
}

}  // namespace headrace::llm
