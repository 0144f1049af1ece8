// The kernel of a module of operators, included as operator_module.h is, once for each value of
// HEADRACE_TRACED. It is the wide one, which has every handler, so one serves for all programs.
#pragma once

#include <string>

#include "headrace/error.h"
#include "ops/gpu_handlers.cuh"
#include "runtime/cuda/interpreter.cuh"

namespace headrace {

/// A kernel's address means something only to this module's copy of the CUDA runtime, and its handle to any.
template <bool kTraced>
const void* module_kernel() {
  const auto kernel =
      &gpu::interpret<gpu::BuildFor<1, kTraced, true>, ops::WideHandlersWith<HEADRACE_OPERATORS>>;
  cudaKernel_t handle = nullptr;
  const cudaError_t status = cudaGetKernel(&handle, reinterpret_cast<const void*>(kernel));
  if (status == cudaSuccess) return handle;
  throw DeviceError(std::string("CUDA failed to load the kernel of " HEADRACE_LIBRARY ": ") +
                    cudaGetErrorString(status));
}

template const void* module_kernel<HEADRACE_TRACED>();

#if !HEADRACE_TRACED
// NOLINTNEXTLINE(misc-definitions-in-headers)
bool module_has_gpu_handler(uint8_t opcode) {
  return op::ApplyHandler<HEADRACE_OPERATORS>::has_handler(opcode);
}
#endif

}  // namespace headrace
