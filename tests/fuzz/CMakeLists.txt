# A libFuzzer program, NAME_fuzz, for each reader of files that a stranger may have written. Its seeds
# are in corpus/NAME. The `fuzz` preset instruments the libraries and turns on the sanitizers.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "HEADRACE_FUZZ needs clang; use `cmake --preset fuzz`")
endif()

foreach(reader adapter config program safetensors trace)
  add_executable(${reader}_fuzz ${reader}_fuzz.cpp)
  target_link_libraries(${reader}_fuzz PRIVATE headrace_models headrace_isa headrace_trace)
  target_compile_options(${reader}_fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(${reader}_fuzz PRIVATE -fsanitize=fuzzer)
  set_target_properties(${reader}_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endforeach()
