headrace_library(api SOURCES arrays.cpp graph.cpp lower.cpp operator_library.cpp operators.cpp program.cpp
  LINKS headrace_engine ${CMAKE_DL_LIBS})
