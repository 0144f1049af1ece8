add_executable(check_time check_time.cpp)
target_link_libraries(check_time PRIVATE headrace_llm)
set_target_properties(check_time PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
