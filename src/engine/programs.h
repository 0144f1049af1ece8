#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "engine/adapter_pool.h"
#include "engine/decode.h"
#include "engine/prefill.h"

namespace headrace::llm {

/// All the steps of a model, with or without an adapter pool. Each is compiled when it is first needed.
class Programs {
 public:
  explicit Programs(Model& model) : model_(model), prefill_(model) {}
  Programs(Model& model, const AdapterPool& pool)
      : model_(model),
        pool_(&pool),
        prefill_(model, {}, false, pool.extension({pool.shape(), pool.shape().ranks})) {}

  Prefill& prefill() { return prefill_; }

  /// The decode step for this many rows, whose adapters have this many ranks together.
  Decode& decode(uint32_t rows, uint32_t ranks = 0) {
    const uint32_t batch = batch_for(rows);
    const Lora lora(pool_ != nullptr ? pool_->shape() : PoolShape{}, ranks);
    const std::pair key(batch, lora.listed_ranks({.sequences = batch}));
    if (!decodes_.contains(key))
      decodes_.try_emplace(key, model_, batch, std::nullopt,
                           pool_ != nullptr ? pool_->extension(lora) : StepExtension{});
    return decodes_.at(key);
  }

  /// Compiles now for batches of up to `most_rows` rows, each with an adapter of up to `most_rank`.
  void load_all(uint32_t most_rows, uint32_t most_rank = 0) {
    for (uint32_t rows = 1; rows <= batch_for(most_rows); rows *= 2) {
      for (uint32_t ranks = 0; ranks <= rows * most_rank; ranks += kPageRanks) decode(rows, ranks);
    }
    prefill_.load_all();
  }

 private:
  Model& model_;
  const AdapterPool* pool_ = nullptr;
  Prefill prefill_;
  std::map<std::pair<uint32_t, uint32_t>, Decode> decodes_;  // by batch and listed ranks
};

}  // namespace headrace::llm
