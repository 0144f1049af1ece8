if(HEADRACE_HAS_CUDA)
  headrace_test(cuda SOURCES handlers_test.cpp lone.cu LINKS headrace_runtime)
endif()
