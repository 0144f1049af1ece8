// The kernels of a module of operators. It is included as operator_module.h is, once for each value of
// HEADRACE_TRACED. They have the built-in handlers too, so one that is wide and one that is not serve for all
// programs of one stream.
#pragma once

#include <string>

#include "headrace/error.h"
#include "runtime/cuda/kernel.cuh"

// Outside our namespace, where no name of ours can hide one of the module's.
using HeadraceOperators = headrace::ops::BuiltIn::With<HEADRACE_OPERATORS>;

namespace headrace {

template <class Build>
Kernel module_kernel() {
  using Handlers = ops::HandlerSet<HeadraceOperators, HeadraceOperators>;
  Kernel kernel = gpu::kernel_of<Build, Handlers>();
  // A kernel's address means something only to this module's copy of the CUDA runtime, and its handle to any.
  kernel.entry = []() -> const void* {
    cudaKernel_t handle = nullptr;
    const cudaError_t status =
        cudaGetKernel(&handle, reinterpret_cast<const void*>(&gpu::interpret<Build, Handlers>));
    if (status == cudaSuccess) return handle;
    throw DeviceError(std::string("CUDA failed to load the kernel of " HEADRACE_LIBRARY ": ") +
                      cudaGetErrorString(status));
  };
  return kernel;
}

template <bool kTraced>
void add_module_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back(module_kernel<gpu::BuildFor<1, kTraced, false>>());
  kernels.push_back(module_kernel<gpu::BuildFor<1, kTraced, true>>());
}

template void add_module_kernels<HEADRACE_TRACED>(std::vector<Kernel>&);

}  // namespace headrace
