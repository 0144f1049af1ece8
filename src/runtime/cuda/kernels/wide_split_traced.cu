// The wide kernel for cores of two streams, with tracing.
#include "runtime/cuda/kernel.cuh"

template headrace::Kernel
headrace::gpu::built_in_kernel<headrace::gpu::BuildFor<2, true, headrace::Tier::kWide>>();
