#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/cuda/driver.h"
#include "runtime/cuda/tensor_tables.h"

namespace headrace::gpu {

/// A program in the card's memory, linked to its buffers, with the tensors and counters that it owns.
class Image {
 public:
  /// The program has passed check_loadable.
  Image(Card& card, const Program& program, const Bindings& bindings);

  /// A launch with its tables and sizes filled in.
  const Launch& launch() const { return launch_; }

  /// External tensors have null addresses in these tables.
  const TensorTables& tables() const { return tables_; }

  /// Returns counters and handoff buffers to their state before the first step, in the stream's order.
  void reset() const;

 private:
  std::byte* storage_for(const TensorDecl& tensor, const Bindings& bindings);
  void link_tensors(const Program& program, const Bindings& bindings);
  void link_dependencies(const Program& program);
  void link_code(const Program& program);
  void link_pools(const Program& program);

  template <class T>
  const T* upload(const std::vector<T>& items) {
    return owned_.emplace_back(card_, std::span(items)).template get<const T>();
  }

  Card& card_;
  Launch launch_{};
  TensorTables tables_;
  std::vector<std::shared_ptr<Buffer>> bound_;
  std::vector<Allocation> owned_, handoffs_;
  Allocation counters_;
  std::optional<Allocation> tickets_;
};

}  // namespace headrace::gpu
