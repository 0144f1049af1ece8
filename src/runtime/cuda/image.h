#pragma once

#include <optional>
#include <vector>

#include "isa/ranks.h"
#include "runtime/cuda/storage.h"
#include "runtime/cuda/tensor_tables.h"

namespace headrace::gpu {

/// One rank's code and tables in its card's memory, linked to the program's storage. It has only the tensors
/// and dependencies that the rank names, so that they fit a core's cache however many ranks there are.
class Image {
 public:
  /// `sharing` ranks run on the card.
  Image(Card& card, const RankProgram& own, const Storage& storage, uint32_t rank, uint32_t sharing);

  /// A launch with its tables and sizes filled in.
  const Launch& launch() const { return launch_; }

  /// External tensors have null addresses in these tables.
  const TensorTables& tables() const { return tables_; }

  /// Returns the pools to their state before the first step, in the stream's order.
  void reset() const;

 private:
  void link_tensors(const RankProgram& own, const Storage& storage, uint32_t rank);
  void link_dependencies(const RankProgram& own, const Storage& storage, uint32_t rank);
  void link_peers(const RankProgram& own, const Storage& storage, uint32_t rank);
  void link_code(const Program& program, bool fuses);
  void link_pools(const Program& program, uint32_t* counters);

  template <class T>
  const T* upload(const std::vector<T>& items) {
    return owned_.emplace_back(card_, std::span(items)).template get<const T>();
  }

  Card& card_;
  Launch launch_{};
  TensorTables tables_;
  std::vector<Allocation> owned_;
  std::optional<Allocation> tickets_;
};

}  // namespace headrace::gpu
