headrace_library(models SOURCES capacity.cpp lora.cpp step.cpp LINKS headrace_checkpoint headrace_ops)
