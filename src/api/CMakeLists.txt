headrace_library(api SOURCES arrays.cpp graph.cpp lower.cpp operators.cpp program.cpp LINKS headrace_llm)
