// What adapter_config.json says of a LoRA adapter's ranks and scales.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace headrace::llm {

struct ModuleSettings {
  uint32_t rank = 0;
  double scale = 0;
};

/// Takes a name such as model.layers.0.self_attn.q_proj.
using AdapterConfig = std::function<ModuleSettings(const std::string& module)>;

/// Throws InputError, with a message that starts `source:` and names the key, for anything but plain LoRA.
AdapterConfig parse_adapter_config(std::string_view text, std::string_view source);

}  // namespace headrace::llm
