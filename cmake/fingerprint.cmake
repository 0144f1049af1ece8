# A script that writes fingerprint.cpp in the working folder, from the content of SOURCES.
foreach(source ${SOURCES})
  file(SHA256 ${source} hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
file(WRITE fingerprint.cpp
  "#include \"compiler/fingerprint.h\"\nconst char* const headrace::kSourceFingerprint = \"${hash}\";\n")
