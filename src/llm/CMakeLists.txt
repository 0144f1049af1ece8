# The readers need no device, so the fuzzers link them alone.
headrace_library(checkpoint
  SOURCES checkpoint.cpp chunks.cpp config.cpp generation_config.cpp json.cpp mapped_file.cpp rope_config.cpp
          safetensors.cpp weights.cpp
  LINKS nlohmann_json::nlohmann_json)

headrace_library(llm
  SOURCES architecture.cpp capacity.cpp decode.cpp inspect.cpp llm.cpp model.cpp pages.cpp pipeline.cpp
          prefill.cpp session.cpp split.cpp target.cpp
  LINKS headrace_checkpoint headrace_ops headrace_compiler headrace_runtime headrace_trace)
