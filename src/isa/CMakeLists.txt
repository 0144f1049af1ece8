headrace_library(isa SOURCES
  fields.cpp instance.cpp operands.cpp pool.cpp program.cpp registry.cpp
  text_meaning.cpp text_parse.cpp text_parse_uop.cpp text_print.cpp
  validate.cpp validate_meaning.cpp validate_sharing.cpp validate_uop.cpp
  ../ops/general/library.cpp)  # the rows with which the registry starts

# It has CPU handlers, whose bits should be the same with every compiler.
set_source_files_properties(../ops/general/library.cpp PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off SKIP_PRECOMPILE_HEADERS ON)
