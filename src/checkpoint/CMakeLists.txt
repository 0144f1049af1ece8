headrace_library(checkpoint
  SOURCES adapter.cpp adapter_config.cpp checkpoint.cpp config.cpp folder.cpp generation_config.cpp rope_config.cpp
          safetensors.cpp settings.cpp weights.cpp
  LINKS headrace_base)
