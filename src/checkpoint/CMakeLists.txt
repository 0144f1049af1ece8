headrace_library(checkpoint
  SOURCES adapter.cpp adapter_config.cpp checkpoint.cpp folder.cpp generation_config.cpp safetensors.cpp settings.cpp
  LINKS headrace_base)
