#include "llm/target.h"

#include <cstdlib>

#include "isa/require.h"
#include "llm/mapped_file.h"

namespace headrace::llm {

const Costs& built_in_costs(const Device& device) {
  if (device.id() == "cpu") return Costs::cpu();
  // The H20 and the GH200 have memory as fast as the H200's.
  return device.name().find("H20") != std::string::npos ? Costs::h200() : Costs::h100();
}

Costs read_costs(const std::filesystem::path& path) {
  return parse_costs(MappedFile(path).text(), path.string());
}

Costs costs_of(const Device& device) {
  const char* path = std::getenv("HEADRACE_MACHINE");  // NOLINT(concurrency-mt-unsafe): we set no variable
  if (path == nullptr || *path == '\0') return built_in_costs(device);
  try {
    return read_costs(path);
  } catch (const InputError& error) {
    refuse("HEADRACE_MACHINE: {}", error.what());
  }
}

}  // namespace headrace::llm
