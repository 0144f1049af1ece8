// The wide kernels with tracing. They have no registers to spare for it, and so may spill.
#include "runtime/cuda/kernel.cuh"
#include "runtime/cuda/kernels.h"

std::vector<headrace::Kernel> headrace::gpu::traced_wide_kernels() {
  return {kernel_of<BuildFor<1, true, true>>(), kernel_of<BuildFor<2, true, true>>()};
}
