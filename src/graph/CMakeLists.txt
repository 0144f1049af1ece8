headrace_library(graph SOURCES declare.cpp evaluate.cpp graph.cpp LINKS headrace_isa)
