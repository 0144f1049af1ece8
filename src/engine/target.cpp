#include "engine/target.h"

#include <cstdlib>

#include "base/input_file.h"
#include "compiler/cache.h"
#include "headrace/llm.h"
#include "isa/require.h"

namespace headrace::llm {

const Costs& built_in_costs(const Device& device) {
  if (device.id() == "cpu") return Costs::cpu();
  // The H20 and the GH200 have memory as fast as the H200's.
  return device.name().find("H20") != std::string::npos ? Costs::h200() : Costs::h100();
}

Costs read_costs(const std::filesystem::path& path) { return parse_costs(read_text(path), path.string()); }

Costs costs_of(const Device& device) {
  const char* path = std::getenv("HEADRACE_MACHINE");  // NOLINT(concurrency-mt-unsafe): we set no variable
  if (path == nullptr || *path == '\0') return built_in_costs(device);
  try {
    return read_costs(path);
  } catch (const InputError& error) {
    refuse("HEADRACE_MACHINE: {}", error.what());
  }
}

Schedule read_schedule(const std::filesystem::path& path) { return {read_text(path), path.string()}; }

std::filesystem::path tuned_path(const Device& device, std::string_view key) {
  return ProgramCache::of_user().tuned_path(device.name(), device.machine(), key);
}

Program compile_tuned(const Graph& graph, const Device& device, const CompileOptions& options,
                      std::string_view key, bool* is_tuned) {
  const ProgramCache cache = ProgramCache::of_user();
  try {
    if (const auto schedule =
            key.empty() ? std::nullopt : cache.tuned_schedule(device.name(), device.machine(), key)) {
      schedule->require_nodes(graph);
      Program program = cache.compile(graph, device.machine(), schedule->applied_to(options));
      if (is_tuned != nullptr) *is_tuned = true;
      return program;
    }
  } catch (const Interrupted&) {
    throw;
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
    // A tuned schedule that fails, even in the checker, is ignored like any other damage to the cache.
  }
  return cache.compile(graph, device.machine(), options);
}

}  // namespace headrace::llm
