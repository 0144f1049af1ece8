headrace_library(graph SOURCES evaluate.cpp graph.cpp LINKS headrace_isa)
