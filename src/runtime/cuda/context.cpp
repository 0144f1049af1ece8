#include "runtime/cuda/context.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "isa/require.h"

namespace headrace::gpu {
namespace {

template <class Function>
Function* find_function(const char* name) {
  return reinterpret_cast<Function*>(driver_function(name));
}

struct ContextApi {
  decltype(cuDeviceGet)* get_device = find_function<decltype(cuDeviceGet)>("cuDeviceGet");
  decltype(cuDevicePrimaryCtxRetain)* retain =
      find_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(cuCtxPushCurrent)* push = find_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  decltype(cuCtxPopCurrent)* pop = find_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
};

const ContextApi& context_api() {
  static const ContextApi api;
  return api;
}

}  // namespace

void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* const function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) throw DeviceError(fmt::format("the NVIDIA driver has no {}", name));
  return function;
}

CUcontext primary_context(int ordinal) {
  const cudaError_t status = cudaInitDevice(ordinal, 0, 0);
  require(status == cudaSuccess, "cuda:{} cannot be used: {}", ordinal, cudaGetErrorString(status));
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUresult result = context_api().get_device(&device, ordinal);
  if (result == CUDA_SUCCESS) result = context_api().retain(&context, device);
  require(result == CUDA_SUCCESS, "cuda:{} cannot be used: driver error {}", ordinal,
          static_cast<int>(result));
  return context;
}

// Destructors use guards, so this cannot throw. If the push fails, the guarded call reports the error.
ContextGuard::ContextGuard(CUcontext context) noexcept
    : is_pushed_(context_api().push(context) == CUDA_SUCCESS) {}

ContextGuard::~ContextGuard() {
  CUcontext popped = nullptr;
  if (is_pushed_) context_api().pop(&popped);
}

}  // namespace headrace::gpu
