headrace_library(cpu
  SOURCES adversarial_driver.cpp buffer.cpp claim.cpp compute_unit.cpp control_unit.cpp core.cpp device.cpp
          executable.cpp load_unit.cpp memory.cpp read_ceiling.cpp store_unit.cpp threaded_driver.cpp workers.cpp
  LINKS headrace_runtime_common headrace_ops_cpu Threads::Threads)

# Highway includes read_ceiling.cpp again, and GCC warns of coroutines with local types in an included file.
set_target_properties(headrace_cpu PROPERTIES UNITY_BUILD OFF)
