// The kernel for steps of a few rows.
#include "runtime/cuda/kernel.cuh"

template headrace::Kernel headrace::gpu::built_in_kernel<headrace::gpu::BuildFor<1, false>>();
