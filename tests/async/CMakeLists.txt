set(sources exchange_test.cpp program_test.cpp task_test.cpp)
headrace_test(async SOURCES ${sources} LINKS headrace_async)

# The same tests, built by clang. They need a Hopper card, so ctest does not know them.
if(HEADRACE_ASYNC_GPU)
  headrace_add_async_executable(async_gpu_test GPU SOURCES ${sources} LINKS GTest::gmock GTest::gtest_main rapidcheck)
  set_target_properties(async_gpu_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
