headrace_library(cuda
  SOURCES buffer.cpp device.cpp driver.cpp executable.cpp image.cpp interpreter.cu service_kernels.cu trace_ring.cpp
  LINKS headrace_runtime_common CUDA::cudart_static)
# A spill is a trip to L2 behind the weights.
set_source_files_properties(interpreter.cu PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
