headrace_test(formats SOURCES pack_test.cpp LINKS headrace_formats)
