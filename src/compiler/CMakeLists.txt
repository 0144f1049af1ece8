headrace_library(compiler
  SOURCES bind.cpp compile.cpp encode.cpp flows.cpp fuse.cpp hoist.cpp lower.cpp prune.cpp roll.cpp tile.cpp
  LINKS headrace_check headrace_graph)
