headrace_test(checkpoint
  SOURCES adapter_test.cpp checkpoint_test.cpp quantisation_test.cpp
  LINKS headrace_test_checkpoints headrace_runtime)
