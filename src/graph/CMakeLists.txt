headrace_library(graph SOURCES evaluate.cpp graph.cpp together.cpp LINKS headrace_isa)
