headrace_library(bench
  SOURCES ablation.cpp calibrate.cpp jobs.cpp lora.cpp overlap.cpp stopwatch.cpp trace_costs.cpp tune.cpp
          workload.cpp
  LINKS headrace_engine)

if(HEADRACE_HAS_CUDA)
  target_sources(headrace_bench PRIVATE cuda/kernels.cu cuda/rivals.cpp)
  target_compile_definitions(headrace_bench PRIVATE HEADRACE_HAS_CUDA)
endif()
