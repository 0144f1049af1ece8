// Which pages of the KV cache belong to which sequences, and what they hold. No device is involved.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace headrace::llm {

/// The KV pages, and the prefix cache. A page in the prefix cache is never written again. Any sequence that
/// starts with the same tokens may use it, and once none does, it is idle until it is evicted.
class PagePool {
 public:
  /// The first of the null pages, which are never handed out. Padding rows write their keys and values there.
  static constexpr int32_t kNullPage = 0;

  /// Identifies all that a page's content depends on, except its own tokens. For a first page that is the
  /// adapter's id, or 0. Later ones get a serial number rather than a hash, so no two can collide.
  using Prefix = uint64_t;

  struct Match {
    int32_t page = kNullPage;
    uint32_t rows = 0;
    Prefix next = 0;  // of the page after it
  };

  PagePool() = default;
  PagePool(uint32_t pages, uint32_t page_rows, uint32_t null_pages = 1);
  PagePool(PagePool&&) = default;
  PagePool& operator=(PagePool&&) = default;

  uint32_t page_rows() const { return page_rows_; }
  uint32_t null_slots() const { return null_pages_ * page_rows_; }
  /// The pages that no sequence uses, whether they are blank or idle.
  size_t free_pages() const { return blank_.size() + idle_.size(); }

  /// Distinct rows of the cache that hold nothing until the next take(): those of the null pages, and then
  /// those of free ones.
  std::vector<int32_t> padding_slots(uint32_t count);

  /// Takes a blank page, or else evicts the one that has been idle longest. One must be free.
  int32_t take();
  void share(int32_t page);
  void give_back(int32_t page);

  /// Adds a page to the prefix cache, and returns the prefix of the page after it.
  Prefix add_to_prefix_cache(int32_t page, Prefix prefix, std::span<const int32_t> tokens);
  /// The cached page that shares the longest start with `tokens`.
  Match find(Prefix prefix, std::span<const int32_t> tokens) const;
  /// Takes a page in which to continue a partial match: the matched page itself, if that loses no cached
  /// token. One page must be free.
  int32_t branch(const Match& match);
  /// Empties the prefix cache, for when it may hold wrong values.
  void clear_prefix_cache();

 private:
  using Index = std::multimap<std::pair<Prefix, std::vector<int32_t>>, int32_t>;

  struct Page {
    uint32_t users = 0;
    uint64_t idle_since = 0;
    Prefix next = 0;
    std::optional<Index::iterator> entry;
  };

  void evict(int32_t page);

  uint32_t page_rows_ = 1, null_pages_ = 1;
  std::vector<Page> states_;
  std::vector<int32_t> blank_;
  std::set<std::pair<uint64_t, int32_t>> idle_;
  Index index_;
  uint64_t clock_ = uint64_t{1} << 63;  // gives times and serial numbers, above any adapter's id
};

/// The tokens whose keys and values are in the cache, and the pages that hold them or are reserved for
/// those to come. A token is appended only once its step has completed, so a cancelled step leaves no trace.
class Sequence {
 public:
  using CopyRows = std::function<void(int32_t from_page, int32_t to_page, uint32_t rows)>;

  /// `adapter` is the id of the adapter that its keys and values are computed with, or 0.
  explicit Sequence(PagePool& pool, uint64_t adapter = 0)
      : pool_(pool), adapter_(adapter), prefix_(adapter) {}
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() { truncate(0); }

  uint64_t adapter() const { return adapter_; }
  uint32_t length() const { return static_cast<uint32_t>(tokens_.size()); }
  std::span<const int32_t> tokens() const { return tokens_; }
  std::span<const int32_t> pages() const { return pages_; }

  /// The row of the cache for a reserved position.
  int32_t kv_slot(uint32_t position) const;

  /// How many more pages it needs for `length` positions in all.
  size_t missing_pages(uint32_t length) const;
  /// Takes those pages. Throws InputError if the pool has too few.
  void reserve(uint32_t length);
  /// Gives back the pages that hold no token.
  void unreserve() { truncate(length()); }
  void append(int32_t token) { tokens_.push_back(token); }
  void append(std::span<const int32_t> tokens) {
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  }
  /// Forgets all but the first `length` tokens, and gives back the pages that they do not need. It keeps all
  /// its pages that are in the prefix cache, or none.
  void truncate(uint32_t length);

  /// Gives an empty sequence as many of `tokens` as the prefix cache has, and reserves `length` positions,
  /// which are more. If that would not leave `margin` pages free, it stays empty and returns false.
  bool reuse_prefix(std::span<const int32_t> tokens, uint32_t length, size_t margin, const CopyRows& copy);
  /// After reuse_prefix(), takes more of `tokens` from the last page of `other`, which is not full and so not
  /// in the prefix cache.
  void reuse_last_page(const Sequence& other, std::span<const int32_t> tokens, const CopyRows& copy);
  /// Adds its full pages to the prefix cache.
  void cache_full_pages();
  /// Adds all its pages to the prefix cache, and becomes empty.
  void release();

 private:
  PagePool& pool_;
  uint64_t adapter_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
  uint32_t cached_ = 0;      // the tokens in the prefix cache
  PagePool::Prefix prefix_;  // of the page after those
};

}  // namespace headrace::llm
