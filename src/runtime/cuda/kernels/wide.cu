// The kernel for wide programs, whose registers and code decoding should not have to pay for.
#include "runtime/cuda/kernel.cuh"

template headrace::Kernel
headrace::gpu::built_in_kernel<headrace::gpu::BuildFor<1, false, headrace::Tier::kWide>>();
