// Any adapter_config.json is refused with an InputError, or gives a rank and a scale that make sense.
#include <cmath>

#include "checkpoint/adapter.h"
#include "isa/require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace headrace;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    const auto [rank, scale] = llm::parse_adapter_config(text, "a.json")("model.layers.1.self_attn.q_proj");
    ensure(rank >= 1 && rank <= llm::kMaxRanks && std::isfinite(scale), "the settings are in range");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
