// The kernel for steps of tens of rows, whose products are skinny GEMMs.
#include "runtime/cuda/kernel.cuh"

template headrace::Kernel
headrace::gpu::built_in_kernel<headrace::gpu::BuildFor<1, false, headrace::Tier::kBatch>>();
