// The wide kernel with tracing.
#include "runtime/cuda/kernel.cuh"

template headrace::Kernel
headrace::gpu::built_in_kernel<headrace::gpu::BuildFor<1, true, headrace::Tier::kWide>>();
