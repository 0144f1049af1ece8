headrace_require(GTest libgmock-dev rapidcheck librapidcheck-dev)
include(GoogleTest)

add_library(headrace_test_environment OBJECT support/environment.cpp)
target_link_libraries(headrace_test_environment PRIVATE headrace_options)

# headrace_test(NAME SOURCES ... LINKS ...) makes the program NAME_test and registers its cases.
function(headrace_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)  # it compiles sooner
  target_link_libraries(${name}_test PRIVATE
    ${ARG_LINKS} headrace_test_environment GTest::gmock GTest::gtest_main rapidcheck)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  headrace_make_portable(${name}_test DESTINATION . COMPONENT tests)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

foreach(folder isa check compiler runtime cpu cuda trace llm bench)
  add_subdirectory(${folder})
endforeach()

# With the programs, these make a folder that runs by itself on another host.
install(DIRECTORY data/models DESTINATION data COMPONENT tests)
install(PROGRAMS ${PROJECT_SOURCE_DIR}/scripts/run-gpu-tests RENAME run DESTINATION . COMPONENT tests)
install(PROGRAMS ${PROJECT_SOURCE_DIR}/scripts/sanitize-gpu RENAME sanitize DESTINATION . COMPONENT tests)
