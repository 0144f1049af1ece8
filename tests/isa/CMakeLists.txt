headrace_test(isa SOURCES refusal_test.cpp round_trip_test.cpp text_test.cpp LINKS headrace_isa)
