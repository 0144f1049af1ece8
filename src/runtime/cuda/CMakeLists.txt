set(decode_kernels kernels/decode.cu kernels/decode_traced.cu)
set(larger_kernels kernels/decode_split.cu kernels/decode_split_traced.cu kernels/batch.cu kernels/batch_traced.cu
  kernels/wide.cu kernels/wide_split.cu kernels/wide_traced.cu kernels/wide_split_traced.cu
  kernels/decode_ranks.cu kernels/batch_ranks.cu kernels/wide_ranks.cu)
if(NOT HEADRACE_TRACED_KERNELS)
  list(FILTER decode_kernels EXCLUDE REGEX traced)
  list(FILTER larger_kernels EXCLUDE REGEX traced)
endif()
headrace_library(cuda
  SOURCES buffer.cpp context.cpp device.cpp driver.cpp executable.cpp external_binder.cpp fusion.cpp image.cpp
          kernels.cpp ${decode_kernels} ${larger_kernels} rank_group.cpp service_kernels.cu
          storage.cpp tensor_tables.cpp trace_ring.cpp
  LINKS headrace_runtime_common CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(headrace_cuda PRIVATE HEADRACE_TRACED_KERNELS=$<BOOL:${HEADRACE_TRACED_KERNELS}>)
# A spill is a trip to L2 behind the weights.
set_property(TARGET headrace_cuda PROPERTY CUDA_COMPILER_LAUNCHER
  sh ${PROJECT_SOURCE_DIR}/scripts/refuse-slow-kernel ${CMAKE_CUDA_COMPILER_LAUNCHER})
# The packer rounds as the CPU's does, so that both back ends hold the same weights.
set_source_files_properties(service_kernels.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
# The larger kernels keep a few words of the interpreter on the stack, and their µops are too long to notice. No model
# decodes on two streams. The decode kernel for ranks keeps four words there.
set_source_files_properties(${larger_kernels} PROPERTIES COMPILE_DEFINITIONS HEADRACE_MAY_SPILL)
