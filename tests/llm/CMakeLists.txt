headrace_test(llm
  SOURCES accuracy_test.cpp adapter_test.cpp api_test.cpp checkpoint_test.cpp checkpoints.cpp config_test.cpp
          delay_test.cpp engine_test.cpp experts_test.cpp generation_test.cpp memory_test.cpp prefill_test.cpp service_test.cpp settings_test.cpp
          shapes_test.cpp split_test.cpp
  LINKS headrace_llm)
set_source_files_properties(checkpoints.cpp PROPERTIES
  COMPILE_DEFINITIONS HEADRACE_DEFAULT_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
