#include "llm/pages.h"

#include <algorithm>

#include "isa/require.h"
#include "isa/scalar.h"

namespace headrace::llm {

PagePool::PagePool(uint32_t pages, uint32_t page_rows) : page_rows_(page_rows) {
  for (auto page = static_cast<int32_t>(pages) - 1; page > kSparePage; --page) free_.push_back(page);
}

int32_t PagePool::take() {
  ensure(!free_.empty(), "a page is free");
  const int32_t page = free_.back();
  free_.pop_back();
  return page;
}

int32_t Sequence::slot(uint32_t position) const {
  const uint32_t rows = pool_.page_rows();
  return pages_.at(position / rows) * static_cast<int32_t>(rows) + static_cast<int32_t>(position % rows);
}

void Sequence::reserve(uint32_t length) {
  const size_t wanted = ceil_div(length, pool_.page_rows());
  const size_t available = pages_.size() + pool_.free_pages();
  require(wanted <= available, "a sequence of {} tokens needs {} pages of the KV cache, but can have {}",
          length, wanted, available);
  while (pages_.size() < wanted) pages_.push_back(pool_.take());
}

void Sequence::truncate(uint32_t length) {
  tokens_.resize(std::min(length, this->length()));
  while (pages_.size() > ceil_div(this->length(), pool_.page_rows())) {
    pool_.give_back(pages_.back());
    pages_.pop_back();
  }
}

}  // namespace headrace::llm
