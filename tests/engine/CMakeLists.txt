headrace_test(engine
  SOURCES api_test.cpp delay_test.cpp engine_test.cpp generation_test.cpp kv_splits_test.cpp memory_test.cpp
          prefill_test.cpp service_test.cpp settings_test.cpp weights_test.cpp
  LINKS headrace_test_checkpoints headrace_engine)
