headrace_library(isa SOURCES program.cpp)
