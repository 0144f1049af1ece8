// The adapters that are on the device.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "llm/adapter.h"
#include "llm/model.h"
#include "llm/weights.h"

namespace headrace::llm {

/// By their ids.
using Adapters = std::map<uint64_t, std::shared_ptr<const Adapter>>;

uint32_t total_rank(const Adapters& adapters);

/// Adapters side by side along the rank, as if they were one. Between shrink and expand, a mask leaves each
/// row of a batch the ranks of its own. So a step reads each adapter once, and one program serves any mix.
class Bank {
 public:
  /// Throws InputError if the device has no room.
  Bank(const Model& model, const BankShape& shape);

  static BankShape shape_for(const Adapters& adapters);

  const BankShape& shape() const { return shape_; }
  const Bindings& buffers() const { return buffers_; }

  /// Replaces what it holds.
  void fill(const Adapters& adapters);
  bool holds(uint64_t adapter) const { return seats_.contains(adapter); }
  /// `needed`, and those that it holds now if they are still loaded and cost little more.
  Adapters with_those_worth_keeping(Adapters needed) const;

  /// A row of tensors::kRankMask, for an adapter that it holds or for 0.
  std::vector<float> mask(uint64_t adapter) const;

 private:
  struct Seat {
    std::weak_ptr<const Adapter> adapter;
    uint32_t first = 0, ranks = 0;
  };

  BankShape shape_;
  Bindings buffers_;
  std::map<uint64_t, Seat> seats_;
};

inline BankShape shape_of(const Bank* bank) { return bank == nullptr ? BankShape{} : bank->shape(); }

}  // namespace headrace::llm
