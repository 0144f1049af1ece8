// The interpreter with the handlers that decoding needs.
#include "runtime/cuda/interpreter.cuh"

#include "ops/gpu_handlers.cuh"

namespace headrace::gpu {
namespace {

template <uint32_t kStreams, bool kTraced>
const void* kernel() {
  return reinterpret_cast<const void*>(&interpret<BuildFor<kStreams, kTraced>, ops::DecodeHandlers<>>);
}

}  // namespace

const void* interpreter_kernel(uint32_t streams, bool traced) {
  if (traced) return streams == 1 ? kernel<1, true>() : kernel<2, true>();
  return streams == 1 ? kernel<1, false>() : kernel<2, false>();
}

}  // namespace headrace::gpu
