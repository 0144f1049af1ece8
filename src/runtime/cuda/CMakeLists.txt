headrace_library(cuda
  SOURCES buffer.cpp context.cpp device.cpp driver.cpp executable.cpp external_binder.cpp image.cpp
          kernels.cpp kernels/decode.cu kernels/traced_wide.cu kernels/wide.cu service_kernels.cu
          tensor_tables.cpp trace_ring.cpp
  LINKS headrace_runtime_common CUDA::cudart_static ${CMAKE_DL_LIBS})
# A spill is a trip to L2 behind the weights.
set_property(TARGET headrace_cuda PROPERTY CUDA_COMPILER_LAUNCHER
  sh ${PROJECT_SOURCE_DIR}/scripts/refuse-slow-kernel ${CMAKE_CUDA_COMPILER_LAUNCHER})
# The packer rounds as the CPU's does, so that both back ends hold the same weights.
set_source_files_properties(service_kernels.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
# The wide kernels keep a few words of the interpreter on the stack, and their µops are too long to notice.
set_source_files_properties(kernels/wide.cu kernels/traced_wide.cu
  PROPERTIES COMPILE_DEFINITIONS HEADRACE_MAY_SPILL)
