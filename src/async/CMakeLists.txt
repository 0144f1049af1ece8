# Only the host's side, which has no device code. Tasks and executors are compiled into the user's program.
headrace_library(async SOURCES companion.cpp host.cpp threads.cpp threads_companion.cpp
  LINKS headrace_runtime)
if(HEADRACE_HAS_CUDA)
  target_sources(headrace_async PRIVATE cuda/warps.cpp cuda/warps_companion.cpp)
endif()
