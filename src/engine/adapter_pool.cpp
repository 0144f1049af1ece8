#include "engine/adapter_pool.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "isa/require.h"

namespace headrace::llm {
namespace {

/// The tensor cores take as long for fewer.
constexpr uint32_t kLeastRanks = kPanelRows;

/// A factor's rows, and then zeros.
void write_pages(std::span<const uint16_t> factor, std::span<const int32_t> pages, uint32_t layer,
                 Buffer& to) {
  std::vector<uint16_t> page(size_t{kPageRanks} * to.layout().cols);
  for (const int32_t number : pages) {
    const size_t count = std::min(factor.size(), page.size());
    std::fill(std::ranges::copy(factor.first(count), page.begin()).out, page.end(), 0);
    factor = factor.subspan(count);
    to.write(to.layout().first_row(0, layer) + uint64_t{kPageRanks} * number, std::as_bytes(std::span(page)));
  }
}

}  // namespace

uint32_t total_rank(const Adapters& adapters) {
  uint32_t total = 0;
  for (const auto& [id, adapter] : adapters) total += round_up(adapter->rank, kPageRanks);
  return total;
}

BankShape Bank::shape_for(const Adapters& adapters, BankShape present) {
  present.ranks = std::max({present.ranks, std::bit_ceil(total_rank(adapters)), kLeastRanks});
  for (const auto& [id, adapter] : adapters) {
    for (const auto& [name, layers] : adapter->factors) present.weights.insert(name);
  }
  return present;
}

Bank::Bank(const Model& model, const BankShape& shape)
    : shape_(shape), free_pages_(shape.ranks / kPageRanks) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
  for (const Weight& factor : factors_of(model.config(), shape)) {
    buffers_[factor.name] = model.device().allocate(factor.layout, Residence::kDevice);
    buffers_[factor.name]->fill_random(0, 0, 0);  // a tall step multiplies by the free pages too
  }
}

void Bank::seat(const Adapters& needed) {
  turn_ += 1;
  for (auto& [id, seat] : seats_) {
    if (needed.contains(id)) seat.turn = turn_;
  }
  for (const auto& [id, adapter] : needed) {
    if (seats_.contains(id)) continue;
    const uint32_t count = ceil_div(adapter->rank, kPageRanks);
    while (free_pages_.size() < count) {
      const auto idlest =
          std::ranges::min_element(seats_, {}, [](const auto& seat) { return seat.second.turn; });
      ensure(idlest != seats_.end() && idlest->second.turn != turn_,
             "the bank has room for a batch's adapters");
      free_pages_.insert(free_pages_.end(), idlest->second.pages.begin(), idlest->second.pages.end());
      seats_.erase(idlest);
    }
    const std::vector<int32_t> pages(free_pages_.end() - count, free_pages_.end());
    write(*adapter, pages);
    free_pages_.resize(free_pages_.size() - count);
    seats_[id] = {pages, turn_};
  }
}

void Bank::write(const Adapter& adapter, std::span<const int32_t> pages) {
  const Adapter::Factors none;
  for (const std::string& name : shape_.weights) {
    Buffer &shrinks = *buffers_.at(shrink_of(name)), &expands = *buffers_.at(expand_of(name));
    const auto found = adapter.factors.find(name);
    for (uint32_t layer = 0; layer < shrinks.layout().planes; ++layer) {
      const Adapter::Factors& own = found == adapter.factors.end() ? none : found->second[layer];
      write_pages(own.shrink, pages, layer, shrinks);
      write_pages(own.expand, pages, layer, expands);
    }
  }
}

std::span<const int32_t> Bank::pages_of(uint64_t adapter) const {
  return adapter == 0 ? std::span<const int32_t>() : seats_.at(adapter).pages;
}

}  // namespace headrace::llm
