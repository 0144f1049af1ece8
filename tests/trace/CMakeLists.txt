headrace_test(trace
  SOURCES analysis_test.cpp events_test.cpp file_test.cpp synthetic.cpp ../runtime/rig.cpp
  LINKS headrace_runtime headrace_trace)
