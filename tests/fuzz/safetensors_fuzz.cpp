// Any bytes are refused with an InputError, or give tensors that can be read in full.
#include <vector>

#include "isa/require.h"
#include "llm/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace headrace;
  try {
    for (const auto& [name, tensor] : llm::parse_safetensors(std::as_bytes(std::span(data, size)), "file")) {
      uint64_t elements = 1;
      for (const uint64_t dimension : tensor.shape) elements *= dimension;
      ensure(elements <= size, "a tensor is no larger than its file");
      std::vector<uint16_t> narrowed(elements);
      llm::narrow_to_bf16(tensor.type, tensor.data, narrowed);
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
