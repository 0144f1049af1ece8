// The adapters that are on the device.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "checkpoint/adapter.h"
#include "engine/model.h"
#include "models/lora.h"

namespace headrace::llm {

/// By their ids.
using Adapters = std::map<uint64_t, std::shared_ptr<const Adapter>>;

/// With each in whole pages.
uint32_t total_rank(const Adapters& adapters);

/// Pages of ranks. An adapter has the same ones in both factors of every projection and layer, with zeros
/// where it has a lower rank or none.
class Bank {
 public:
  /// Throws InputError if the device has no room.
  Bank(const Model& model, const BankShape& shape);

  /// The least that has room for the adapters, and for all that `present` has room for.
  static BankShape shape_for(const Adapters& adapters, BankShape present);

  const BankShape& shape() const { return shape_; }
  const Bindings& buffers() const { return buffers_; }

  /// Writes those that it lacks, over the ones that were needed longest ago.
  void seat(const Adapters& needed);

  /// Of an adapter that it holds, or none for 0.
  std::span<const int32_t> pages_of(uint64_t adapter) const;

 private:
  struct Seat {
    std::vector<int32_t> pages;
    uint64_t turn = 0;  // in which it was last needed
  };

  void write(const Adapter& adapter, std::span<const int32_t> pages);

  BankShape shape_;
  Bindings buffers_;
  std::map<uint64_t, Seat> seats_;
  std::vector<int32_t> free_pages_;
  uint64_t turn_ = 0;
};

inline Adaptation adaptation_of(const Bank* bank, uint32_t listed = 0) {
  return bank == nullptr ? Adaptation{} : Adaptation{bank->shape(), listed};
}

}  // namespace headrace::llm
