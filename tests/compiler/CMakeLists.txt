headrace_test(compiler
  SOURCES case.cpp operator_test.cpp passes_test.cpp random_graph_test.cpp sample_test.cpp
  LINKS headrace_compiler headrace_ops headrace_runtime)
