headrace_library(formats SOURCES pack.cpp unpack.cpp LINKS headrace_isa)
target_compile_options(headrace_formats PRIVATE -ffp-contract=off)
