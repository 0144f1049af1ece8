#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "engine/adapter_pool.h"
#include "engine/decode.h"
#include "engine/prefill.h"

namespace headrace::llm {

/// All the steps of a model, or of a model and a bank of adapters. Each is compiled when it is first needed.
class Programs {
 public:
  explicit Programs(Model& model, const Bank* bank = nullptr)
      : model_(model), bank_(bank), prefill_(model, std::nullopt, false, bank) {}

  Prefill& prefill() { return prefill_; }

  /// For rows whose adapters have this many ranks together.
  Decode& decode(uint32_t rows, uint32_t ranks = 0) {
    const uint32_t batch = batch_for(rows);
    const uint32_t listed = bank_ != nullptr && lists_ranks(batch) ? listed_for(ranks, bank_->shape()) : 0;
    return decodes_.try_emplace({batch, listed}, model_, batch, std::nullopt, bank_, listed).first->second;
  }

  /// For batches of up to `most_rows`, each with an adapter of up to `most_rank`.
  void load_all(uint32_t most_rows, uint32_t most_rank = 0) {
    for (uint32_t rows = 1; rows <= batch_for(most_rows); rows *= 2) {
      for (uint32_t ranks = 0; ranks <= rows * most_rank; ranks += kPageRanks) decode(rows, ranks);
    }
    prefill_.load_all();
  }

 private:
  Model& model_;
  const Bank* bank_;
  Prefill prefill_;
  std::map<std::pair<uint32_t, uint32_t>, Decode> decodes_;  // by batch and listed ranks
};

}  // namespace headrace::llm
