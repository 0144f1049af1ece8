#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>

#include "compiler/compile.h"
#include "compiler/schedule.h"

namespace headrace {

/// A disk cache of programs that have passed the checker, one file each. An entry is used only if its graph,
/// machine, options and the compiler's own sources are the same, and its checksum is right. A folder that
/// cannot be read or written costs only time, and several processes may share one. Entries are not checked
/// again, so a file that another user could have written is never read.
class ProgramCache {
 public:
  static constexpr uint64_t kMostBytes = 256 << 20;

  /// An empty path turns the cache off. Beyond `most_bytes`, the least recently used entries are evicted.
  explicit ProgramCache(std::filesystem::path folder, uint64_t most_bytes = kMostBytes)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  /// In $HEADRACE_CACHE, or else in `headrace` under $XDG_CACHE_HOME or ~/.cache.
  static ProgramCache of_user();

  Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options) const;

  /// The file for the best known schedule of `shape` on this kind of device. Such files are never evicted.
  /// The path is empty if the cache is off.
  std::filesystem::path tuned_path(std::string_view device_name, const Machine& machine,
                                   std::string_view shape) const;
  /// Reads tuned_path(), unless another user could have written it. Throws InputError if it is damaged.
  std::optional<Schedule> tuned_schedule(std::string_view device_name, const Machine& machine,
                                         std::string_view shape) const;

 private:
  void trim(const std::filesystem::path& folder) const;

  std::filesystem::path folder_;
  uint64_t most_bytes_;
};

}  // namespace headrace
