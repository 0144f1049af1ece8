cmake_minimum_required(VERSION 3.22)
project(operator_examples LANGUAGES CXX)
find_package(headrace REQUIRED)

# With HEADRACE_CUDA=OFF, or a Headrace that was built without CUDA, this is for the CPU alone.
headrace_add_operators(my_operators
  HEADERS linear_attention.h exchange.h
  OPERATORS example::LinearAttention example::Exchange)

foreach(program attend all_reduce)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE headrace::headrace)
endforeach()

enable_testing()
set(library $<TARGET_FILE:my_operators>)
get_target_property(devices my_operators HEADRACE_DEVICES)

add_test(NAME all_reduce COMMAND all_reduce ${library})
foreach(device ${devices})
  add_test(NAME attend/${device} COMMAND attend ${library} ${device})
endforeach()

if(Python_EXECUTABLE)
  add_test(NAME all_reduce.py COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/all_reduce.py ${library})
  add_test(NAME attend.py COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/attend.py ${library})
endif()
