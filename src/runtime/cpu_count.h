// How many threads the process can keep busy.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace headrace {

/// The tightest CPU quota of this process's control group and those above it, rounded up to whole CPUs.
/// `root` is where /proc and /sys are found.
std::optional<uint32_t> cgroup_cpu_quota(const std::filesystem::path& root);

/// The CPUs in the affinity mask, or the quota if that is less: in a container the mask often shows the
/// whole host, and threads that spin for each other suffer badly when they are throttled.
uint32_t usable_cpus();

}  // namespace headrace
