// How many threads the process can keep busy.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace headrace {

/// The folders of this process's control groups for a controller, with those of their ancestors. `root` is
/// where /proc and /sys are found.
std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root,
                                                  const std::string& controller);

/// The tightest CPU quota of those groups, rounded up to whole CPUs.
std::optional<uint32_t> cgroup_cpu_quota(const std::filesystem::path& root);

/// The CPUs in the affinity mask, or the quota if that is less: in a container the mask often shows the
/// whole host, and threads that spin for each other suffer badly when they are throttled.
uint32_t usable_cpus();

}  // namespace headrace
