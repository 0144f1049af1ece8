headrace_library(formats SOURCES pack.cpp LINKS headrace_isa)
target_compile_options(headrace_formats PRIVATE -ffp-contract=off)
