headrace_library(cuda
  SOURCES buffer.cpp context.cpp device.cpp driver.cpp executable.cpp external_binder.cpp image.cpp
          kernels.cpp kernels/decode.cu kernels/traced_wide.cu kernels/wide.cu service_kernels.cu
          tensor_tables.cpp trace_ring.cpp
  LINKS headrace_runtime_common CUDA::cudart_static ${CMAKE_DL_LIBS})
# A spill is a trip to L2 behind the weights.
set_property(TARGET headrace_cuda PROPERTY CUDA_COMPILER_LAUNCHER
  sh ${PROJECT_SOURCE_DIR}/scripts/refuse-slow-kernel ${CMAKE_CUDA_COMPILER_LAUNCHER})
# Some toolkits spill a few words in the wide kernels. That is a warning, so that they can still build.
set_source_files_properties(kernels/wide.cu kernels/traced_wide.cu
  PROPERTIES COMPILE_DEFINITIONS HEADRACE_MAY_SPILL)
set_source_files_properties(kernels/wide.cu PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
