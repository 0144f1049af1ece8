file(GLOB families CONFIGURE_DEPENDS families/*.cpp)
headrace_library(models
  SOURCES blocks.cpp capacity.cpp config.cpp encodings.cpp experts.cpp lora.cpp step.cpp weights.cpp ${families}
  LINKS headrace_checkpoint headrace_ops)
