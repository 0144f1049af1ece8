headrace_library(trace
  SOURCES critical_path.cpp file_read.cpp file_write.cpp picture.cpp recording.cpp summary.cpp summary_text.cpp
          tiles.cpp timeline.cpp
  LINKS headrace_runtime_common nlohmann_json::nlohmann_json)
