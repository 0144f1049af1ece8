// Any bytes are refused with an InputError, or give tensors that can be read in full.
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "checkpoint/safetensors.h"
#include "isa/require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace headrace;
  static const int descriptor = memfd_create("input", 0);
  ensure(ftruncate(descriptor, 0) == 0 && std::cmp_equal(pwrite(descriptor, data, size, 0), size),
         "the input can be written");
  try {
    const llm::InputFile file(fmt::format("/proc/self/fd/{}", descriptor));
    for (const auto& [name, tensor] : llm::read_safetensors(file)) {
      uint64_t elements = 1;
      for (const uint64_t dimension : tensor.shape) elements *= dimension;
      ensure(elements <= size, "a tensor is no larger than its file");
      if (!llm::is_plain(tensor.type)) continue;
      ensure(llm::read_floats(file, tensor).size() == elements, "a tensor has the elements of its shape");
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
