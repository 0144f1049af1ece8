"""On SIGUSR1, a process with this on its path runs a kernel that traps. Its CUDA context is then lost."""

import ctypes
import signal

PTX = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry fail() { trap; }"


def trap(*_):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, module, kernel = (ctypes.c_void_p() for _ in range(3))
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuModuleLoadData(ctypes.byref(module), PTX) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"fail") == 0
    assert cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None) == 0


signal.signal(signal.SIGUSR1, trap)
