#include "runtime/cpu_count.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>

#include "isa/scalar.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

/// With no quota, version 2 has "max" for the first number and version 1 has -1.
std::optional<uint32_t> quota_of(const fs::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream both(group / "cpu.max"); both) {
    both >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<uint32_t>(ceil_div(quota, period));
}

}  // namespace

std::vector<fs::path> control_groups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  // A line is `id:controllers:path`, and version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& name : fs::path(path).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

std::optional<uint32_t> cgroup_cpu_quota(const fs::path& root) {
  std::optional<uint32_t> tightest;
  for (const fs::path& group : control_groups(root, "cpu")) {
    if (const auto quota = quota_of(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

uint32_t usable_cpus() {
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof mask, &mask) == 0;
  const uint32_t cpus = std::max<uint32_t>(1, known ? CPU_COUNT(&mask) : std::thread::hardware_concurrency());
  return std::min(cpus, cgroup_cpu_quota("/").value_or(cpus));
}

}  // namespace headrace
