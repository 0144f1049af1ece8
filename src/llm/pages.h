// Which pages of the KV cache belong to which sequence. No device is involved.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace headrace::llm {

class PagePool {
 public:
  /// Never handed out. Rows of a step that hold no token write their keys and values here.
  static constexpr int32_t kSparePage = 0;

  PagePool() = default;
  PagePool(uint32_t pages, uint32_t page_rows);

  uint32_t page_rows() const { return page_rows_; }
  size_t free_pages() const { return free_.size(); }

  /// The page given back last, or else the lowest that was never used. One must be free.
  int32_t take();
  void give_back(int32_t page) { free_.push_back(page); }

 private:
  uint32_t page_rows_ = 1;
  std::vector<int32_t> free_;
};

/// The tokens whose keys and values are in the cache, and the pages that hold them or are reserved for
/// those to come. A token is appended only once its step has closed, so a cancelled step leaves no trace.
class Sequence {
 public:
  explicit Sequence(PagePool& pool) : pool_(pool) {}
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;
  ~Sequence() { truncate(0); }

  uint32_t length() const { return static_cast<uint32_t>(tokens_.size()); }
  std::span<const int32_t> tokens() const { return tokens_; }
  std::span<const int32_t> pages() const { return pages_; }

  /// The row of the cache for a reserved position.
  int32_t slot(uint32_t position) const;

  /// Takes pages for `length` positions in all. Throws InputError if the pool has too few.
  void reserve(uint32_t length);
  void append(int32_t token) { tokens_.push_back(token); }
  /// Forgets all but the first `length` tokens, and gives back the pages that they do not need.
  void truncate(uint32_t length);

 private:
  PagePool& pool_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
};

}  // namespace headrace::llm
