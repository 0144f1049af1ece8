// The kernels for programs that are not wide.
#include "runtime/cuda/kernel.cuh"
#include "runtime/cuda/kernels.h"

std::vector<headrace::Kernel> headrace::gpu::decode_kernels() {
  return {kernel_of<BuildFor<1, false>>(), kernel_of<BuildFor<2, false>>(), kernel_of<BuildFor<1, true>>(),
          kernel_of<BuildFor<2, true>>()};
}
