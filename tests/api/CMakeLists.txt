headrace_test(api SOURCES graph_test.cpp LINKS headrace_api)
