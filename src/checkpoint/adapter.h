// A LoRA adapter, as PEFT saves it, on the host.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/weight.h"

namespace headrace::llm {

struct ModuleSettings {
  uint32_t rank = 0;
  double scale = 0;
};

/// What adapter_config.json says of each module, given a name such as model.layers.0.self_attn.q_proj.
using AdapterConfig = std::function<ModuleSettings(const std::string& module)>;

/// Throws InputError, with a message that starts `source:` and names the key, for anything but plain LoRA.
AdapterConfig parse_adapter_config(std::string_view text, std::string_view source);

constexpr uint32_t kMaxRanks = 512;

struct Adapter {
  /// A and B in bf16. A linear layer's matrix gains transpose(expand) x shrink.
  struct Factors {
    uint32_t rank = 0;             // 0: the adapter does not change this layer
    std::vector<uint16_t> shrink;  // [rank, inputs]
    std::vector<uint16_t> expand;  // [rank, outputs], scaled, with the outputs in the device's order
  };

  uint64_t id = 0;                                      // unique to this load, and never 0
  uint32_t rank = 0;                                    // the largest of any layer
  std::map<std::string, std::vector<Factors>> factors;  // by Weight::name, for each of its planes
};

/// Reads adapter_config.json and adapter_model.safetensors. Throws InputError unless every tensor that
/// inference reads can be applied to the model's `weights` as PEFT would.
std::shared_ptr<const Adapter> load_adapter(const std::filesystem::path& folder,
                                            std::span<const Weight> weights);

}  // namespace headrace::llm
