add_executable(check_time check_time.cpp)
target_link_libraries(check_time PRIVATE headrace_engine)
set_target_properties(check_time PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# It and the example's module are built only when asked for, since that takes two more kernels.
include(${PROJECT_SOURCE_DIR}/cmake/operators.cmake)
headrace_add_operators(example_operators
  HEADERS ../examples/operators/linear_attention.h ../examples/operators/exchange.h
  OPERATORS example::LinearAttention example::Exchange)
add_executable(linear_attention linear_attention.cpp)
target_link_libraries(linear_attention PRIVATE headrace_api)
add_dependencies(linear_attention example_operators)
set_target_properties(linear_attention example_operators PROPERTIES EXCLUDE_FROM_ALL ON
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
headrace_make_portable(linear_attention DESTINATION . COMPONENT linear_attention)
headrace_make_portable(example_operators DESTINATION . COMPONENT linear_attention)
