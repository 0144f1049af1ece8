headrace_add_async_executable(async_bench GPU SOURCES cuda_bench.cu)
set_target_properties(async_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
headrace_make_portable(async_bench DESTINATION . COMPONENT benchmarks)
