if(HEADRACE_HAS_CUDA)
  headrace_test(cuda SOURCES fusion_test.cpp handlers_test.cpp lone.cu LINKS headrace_runtime)
endif()
