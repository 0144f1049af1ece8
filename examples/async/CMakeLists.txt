cmake_minimum_required(VERSION 3.22)
project(headrace_async_examples LANGUAGES CXX)

option(ON_GPU "Run the tasks on a Hopper card, which needs clang 22" OFF)
if(ON_GPU)
  set(where GPU)
endif()

find_package(headrace REQUIRED)
enable_testing()

foreach(example take_turns producer_consumer traversal feed_program)
  headrace_add_async_executable(${example} ${where} SOURCES ${example}.cpp)
  add_test(NAME ${example} COMMAND ${example})
endforeach()
