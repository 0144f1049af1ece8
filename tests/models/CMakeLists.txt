headrace_test(models
  SOURCES accuracy_test.cpp config_test.cpp experts_test.cpp shapes_test.cpp
  LINKS headrace_test_checkpoints headrace_engine)
