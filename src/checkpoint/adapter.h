// A LoRA adapter, as PEFT saves it, on the host.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace headrace::llm {

constexpr uint32_t kMaxRanks = 512;

struct Adapter {
  /// In bf16. A projection gains the transpose of expand, times shrink.
  struct Factors {
    uint32_t rank = 0;             // 0: the adapter leaves this one alone
    std::vector<uint16_t> shrink;  // [rank, inputs]
    std::vector<uint16_t> expand;  // [rank, outputs], scaled, with the outputs in the device's order
  };

  uint64_t id = 0;                                      // that no other load has had, and never 0
  uint32_t rank = 0;                                    // the largest
  std::map<std::string, std::vector<Factors>> factors;  // by Weight::name, for each of its planes
};

/// Reads adapter_config.json and adapter_model.safetensors. Throws InputError unless every tensor that
/// inference reads can be applied to the model as PEFT would.
std::shared_ptr<const Adapter> load_adapter(const std::filesystem::path& folder, const Config& config);

}  // namespace headrace::llm
