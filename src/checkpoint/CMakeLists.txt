headrace_library(checkpoint
  SOURCES adapter.cpp checkpoint.cpp folder.cpp generation_config.cpp safetensors.cpp
  LINKS headrace_base)
