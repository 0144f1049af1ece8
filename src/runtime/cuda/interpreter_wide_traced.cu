// The wide interpreter with tracing, which has no registers to spare for that and so may spill.
#include "ops/gpu_handlers.cuh"
#include "runtime/cuda/interpreter.cuh"

namespace headrace::gpu {

const void* traced_wide_kernel(uint32_t streams) {
  if (streams == 1)
    return reinterpret_cast<const void*>(&interpret<BuildFor<1, true, true>, ops::WideHandlers>);
  return reinterpret_cast<const void*>(&interpret<BuildFor<2, true, true>, ops::SplitHandlers>);
}

}  // namespace headrace::gpu
