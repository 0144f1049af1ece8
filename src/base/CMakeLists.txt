headrace_library(base SOURCES input_file.cpp json.cpp LINKS nlohmann_json::nlohmann_json)
