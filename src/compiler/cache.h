#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>

#include "compiler/compile.h"
#include "compiler/schedule.h"

namespace headrace {

/// Programs that have passed the checker, a file each. An entry is used only if its graph, machine, options
/// and the compiler's own sources are the same, and its checksum is right. Any other is rebuilt. A folder
/// that cannot be read or written costs only time. Several processes may share one. An entry is not checked
/// again, so none is read that another user could have written. In a folder that others can write to, each
/// user has a private one.
class ProgramCache {
 public:
  static constexpr uint64_t kMostBytes = 256 << 20;

  /// An empty path turns the cache off. Beyond `most_bytes`, the entries that were used longest ago go.
  explicit ProgramCache(std::filesystem::path folder, uint64_t most_bytes = kMostBytes)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  /// In $HEADRACE_CACHE, or else in `headrace` under $XDG_CACHE_HOME or ~/.cache.
  static ProgramCache of_user();

  Program compile(const Graph& graph, const Machine& machine, const CompileOptions& options) const;

  /// Where the best schedule that has been found for some shape on a kind of device is kept. It is never
  /// trimmed, and it is empty if the cache is off.
  std::filesystem::path tuned_path(std::string_view device_name, const Machine& machine,
                                   std::string_view shape) const;
  /// The schedule that is kept there, unless another user could have written it. Throws InputError if it is
  /// damaged.
  std::optional<Schedule> tuned_schedule(std::string_view device_name, const Machine& machine,
                                         std::string_view shape) const;

 private:
  void trim(const std::filesystem::path& folder) const;

  std::filesystem::path folder_;
  uint64_t most_bytes_;
};

}  // namespace headrace
