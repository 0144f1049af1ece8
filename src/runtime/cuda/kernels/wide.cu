// The kernels for wide programs, whose registers and code decoding should not have to pay for.
#include "runtime/cuda/kernel.cuh"
#include "runtime/cuda/kernels.h"

std::vector<headrace::Kernel> headrace::gpu::wide_kernels() {
  return {kernel_of<BuildFor<1, false, true>>(), kernel_of<BuildFor<2, false, true>>()};
}
