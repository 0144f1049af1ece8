headrace_library(engine
  SOURCES adapter_pool.cpp decode.cpp engine.cpp inspect.cpp kv_splits.cpp llm.cpp logits.cpp model.cpp
          pages.cpp prefill.cpp request.cpp service.cpp session.cpp step_runner.cpp target.cpp weight_loader.cpp
  LINKS headrace_models headrace_compiler headrace_runtime headrace_trace)
