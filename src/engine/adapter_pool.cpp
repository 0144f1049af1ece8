#include "engine/adapter_pool.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "isa/require.h"

namespace headrace::llm {
namespace {

/// The tensor cores take as long for fewer ranks as for this many.
constexpr uint32_t kLeastRanks = kPanelRows;

/// Fills the pages with a factor's rows, and then with zeros.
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

PoolShape AdapterPool::shape_for(const Adapters& adapters, PoolShape present) {
  present.ranks = std::max({present.ranks, std::bit_ceil(total_rank(adapters)), kLeastRanks});
  for (const auto& [id, adapter] : adapters) {
    for (const auto& [name, layers] : adapter->factors) present.weights.insert(name);
  }
  return present;
}

AdapterPool::AdapterPool(const Model& model, const PoolShape& shape)
    : shape_(shape), free_pages_(shape.ranks / kPageRanks) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
  const Lora lora(shape, kPageRanks);
  const Shards shards(model.config(), model.device().machine().ranks, &lora);
  for (const Weight& weight : weights_of(model.config())) {
    if (!shape.weights.contains(weight.name)) continue;
    for (size_t i = 0; const TensorDecl& factor : factors_of(weight, shape.ranks)) {
      const auto buffer = shards.allocate(model.device(), factor.name, factor.name, factor.layout, buffers_);
      buffer->fill_random(0, 0, 0);  // zeros, since a large step multiplies by the free pages too
      factors_[weight.name][i++] = buffer;
    }
  }
}

void AdapterPool::load(const Adapters& needed) {
  clock_ += 1;
  for (auto& [id, resident] : residents_) {
    if (needed.contains(id)) resident.last_needed = clock_;
  }
  for (const auto& [id, adapter] : needed) {
    if (residents_.contains(id)) continue;
    const uint32_t count = ceil_div(adapter->rank, kPageRanks);
    while (free_pages_.size() < count) {
      const auto oldest = std::ranges::min_element(
          residents_, {}, [](const auto& resident) { return resident.second.last_needed; });
      ensure(oldest != residents_.end() && oldest->second.last_needed != clock_,
             "the pool has room for a batch's adapters");
      free_pages_.insert(free_pages_.end(), oldest->second.pages.begin(), oldest->second.pages.end());
      residents_.erase(oldest);
    }
    const std::vector<int32_t> pages(free_pages_.end() - count, free_pages_.end());
    write(*adapter, pages);
    free_pages_.erase(free_pages_.end() - count, free_pages_.end());
    residents_[id] = {pages, clock_};
  }
}

void AdapterPool::write(const Adapter& adapter, std::span<const int32_t> pages) {
  const Adapter::Factors none;
  for (const auto& [name, buffers] : factors_) {
    const auto found = adapter.factors.find(name);
    for (uint32_t layer = 0; layer < buffers[0]->layout().planes; ++layer) {
      const Adapter::Factors& own = found == adapter.factors.end() ? none : found->second[layer];
      write_pages(own.shrink, pages, layer, *buffers[0]);
      write_pages(own.expand, pages, layer, *buffers[1]);
    }
  }
}

StepExtension AdapterPool::extension(const Lora& lora) const {
  const auto tables = [this, lora](const StepShape& shape, std::span<const Sequence* const> sequences) {
    PagesByRow pages(sequences.size());
    for (size_t i = 0; i < sequences.size(); ++i) {
      const uint64_t id = sequences[i] != nullptr ? sequences[i]->adapter() : 0;
      if (id != 0) pages[i] = residents_.at(id).pages;
    }
    return lora.tables(shape, pages);
  };
  return {std::make_shared<Lora>(lora), buffers_, tables};
}

}  // namespace headrace::llm
