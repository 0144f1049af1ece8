// The interpreter for wide programs, which decoding should not have to pay for.
#include "ops/gpu_handlers.cuh"
#include "runtime/cuda/interpreter.cuh"

namespace headrace::gpu {

const void* wide_kernel(uint32_t streams) {
  if (streams == 1)
    return reinterpret_cast<const void*>(&interpret<BuildFor<1, false, true>, ops::WideHandlers>);
  return reinterpret_cast<const void*>(&interpret<BuildFor<2, false, true>, ops::SplitHandlers>);
}

}  // namespace headrace::gpu
