headrace_test(bench SOURCES calibrate_test.cpp LINKS headrace_bench)
