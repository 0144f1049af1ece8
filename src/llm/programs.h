#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <optional>

#include "llm/bank.h"
#include "llm/decode.h"
#include "llm/prefill.h"

namespace headrace::llm {

/// All the steps of a model, or of a model and a bank of adapters. Each is compiled when it is first needed.
class Programs {
 public:
  explicit Programs(Model& model, const Bank* bank = nullptr)
      : model_(model), bank_(bank), prefill_(model, std::nullopt, false, bank) {}

  Prefill& prefill() { return prefill_; }

  /// Batches come in powers of two.
  Decode& decode(uint32_t rows) {
    const uint32_t batch = std::bit_ceil(rows);
    return decodes_.try_emplace(batch, model_, batch, std::nullopt, bank_).first->second;
  }

  void load_all(uint32_t most_rows) {
    for (uint32_t rows = 1; rows <= std::bit_ceil(most_rows); rows *= 2) decode(rows);
    prefill_.load_all();
  }

 private:
  Model& model_;
  const Bank* bank_;
  Prefill prefill_;
  std::map<uint32_t, Decode> decodes_;
};

}  // namespace headrace::llm
