// The calling thread's CUDA context, which decides its current device.
#pragma once

#include <cuda.h>

namespace headrace::gpu {

/// A function of the driver, by its exported name. It is found at run time, so that the library loads where
/// there is no driver. Throws DeviceError if it is missing.
void* driver_function(const char* name);

/// A card's primary context, which the CUDA runtime and other libraries share. It lasts as long as the
/// process. Throws InputError if the card cannot be used.
CUcontext primary_context(int ordinal);

/// Makes a context current until the end of the scope, and then restores the thread's own, even if that is
/// none. Going back with cudaSetDevice() would create a context on a card that the process never uses.
class [[nodiscard]] ContextGuard {
 public:
  explicit ContextGuard(CUcontext context) noexcept;
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard();

 private:
  bool is_pushed_;
};

}  // namespace headrace::gpu
