# The readers need no device, so the fuzzers link them alone.
headrace_library(checkpoint
  SOURCES adapter.cpp adapter_config.cpp checkpoint.cpp config.cpp folder.cpp generation_config.cpp input_file.cpp
          json.cpp rope_config.cpp safetensors.cpp settings.cpp weights.cpp
  LINKS nlohmann_json::nlohmann_json)

headrace_library(llm
  SOURCES answer.cpp architecture.cpp bank.cpp capacity.cpp chunks.cpp decode.cpp engine.cpp inspect.cpp llm.cpp
          logits.cpp low_rank.cpp mailbox.cpp model.cpp pages.cpp pipeline.cpp prefill.cpp service.cpp session.cpp split.cpp
          target.cpp
  LINKS headrace_checkpoint headrace_ops headrace_compiler headrace_runtime headrace_trace)
