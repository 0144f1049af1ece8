#include "llm/bank.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace headrace::llm {
namespace {

/// A tile is at least this wide.
constexpr uint32_t kLeastRanks = 64;

/// Up to here, reading idle adapters in every step costs less than filling the bank again.
constexpr uint32_t kIdleRanks = 128;

}  // namespace

uint32_t total_rank(const Adapters& adapters) {
  uint32_t total = 0;
  for (const auto& [id, adapter] : adapters) total += adapter->rank;
  return total;
}

BankShape Bank::shape_for(const Adapters& adapters) {
  BankShape shape{.ranks = std::max(std::bit_ceil(total_rank(adapters)), kLeastRanks)};
  for (const auto& [id, adapter] : adapters) {
    for (const auto& [name, layers] : adapter->factors) shape.weights.insert(name);
  }
  return shape;
}

Bank::Bank(const Model& model, const BankShape& shape) : shape_(shape) {
  for (const Weight& factor : factors_of(model.config(), shape))
    buffers_[factor.name] = model.device().allocate(factor.layout, Residence::kDevice);
}

void Bank::fill(const Adapters& adapters) {
  std::map<uint64_t, Seat> seats;
  for (uint32_t first = 0; const auto& [id, adapter] : adapters) {
    seats[id] = {adapter, first, adapter->rank};
    first += adapter->rank;
  }
  seats_.clear();  // until all is written
  for (const std::string& name : shape_.weights) {
    Buffer &shrinks = *buffers_.at(shrink_of(name)), &expands = *buffers_.at(expand_of(name));
    const size_t inputs = shrinks.layout().cols, outputs = expands.layout().rows;
    for (uint32_t layer = 0; layer < shrinks.layout().planes; ++layer) {
      std::vector<uint16_t> shrink(shape_.ranks * inputs), expand(outputs * shape_.ranks);
      for (const auto& [id, adapter] : adapters) {
        const auto found = adapter->factors.find(name);
        if (found == adapter->factors.end()) continue;
        const Adapter::Factors& own = found->second[layer];
        const uint32_t first = seats.at(id).first;
        std::ranges::copy(own.shrink, &shrink[first * inputs]);
        for (size_t row = 0; row < outputs; ++row)
          std::copy_n(own.expand.data() + row * own.rank, own.rank, &expand[row * shape_.ranks + first]);
      }
      shrinks.write(shrinks.layout().first_row(0, layer), std::as_bytes(std::span(shrink)));
      expands.write(expands.layout().first_row(0, layer), std::as_bytes(std::span(expand)));
    }
  }
  seats_ = std::move(seats);
}

Adapters Bank::with_those_worth_keeping(Adapters needed) const {
  const uint32_t most = std::max(shape_for(needed).ranks, kIdleRanks);
  for (const auto& [id, seat] : seats_) {
    const auto adapter = seat.adapter.lock();
    if (adapter && total_rank(needed) + adapter->rank <= most) needed.emplace(id, adapter);
  }
  return needed;
}

std::vector<float> Bank::mask(uint64_t adapter) const {
  std::vector<float> mask(shape_.ranks);
  if (adapter != 0) std::fill_n(&mask[seats_.at(adapter).first], seats_.at(adapter).ranks, 1);
  return mask;
}

}  // namespace headrace::llm
