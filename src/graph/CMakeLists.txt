headrace_library(graph SOURCES declare.cpp evaluate.cpp graph.cpp together.cpp LINKS headrace_isa)
