// The wide kernel for cores of two streams.
#include "runtime/cuda/kernel.cuh"

template headrace::Kernel
headrace::gpu::built_in_kernel<headrace::gpu::BuildFor<2, false, headrace::Tier::kWide>>();
