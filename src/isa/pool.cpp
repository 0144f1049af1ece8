#include "isa/pool.h"

#include <algorithm>
#include <span>

namespace headrace {

std::vector<CounterId> counters_awaited(const CoreProgram& task) {
  std::vector<CounterId> counters;
  for (const Uop& uop : task.memory) {
    if (uop.is_memory() && uop.memory.wait != kNone) counters.push_back({uop.memory.wait, uop.memory.plane});
  }
  std::ranges::sort(counters);
  counters.erase(std::ranges::unique(counters).begin(), counters.end());
  return counters;
}

Pools::Pools(const Program& program) {
  for (uint32_t pool = 0; pool < program.pools(); ++pool) {
    const auto add_section = [&](std::span<const Uop> section) {
      const auto start = static_cast<uint32_t>(kFirstTaskPc + code.size());
      code.insert(code.end(), section.begin(), section.end());
      code.emplace_back(Opcode::kClaim, ControlFields{.immediate = static_cast<int32_t>(pool)});
      return start;
    };
    for (uint32_t stream = 0; stream < kMaxStreams; ++stream) {
      for (const PooledTask& task : std::ranges::equal_range(program.tasks, pool, {}, &PooledTask::pool)) {
        if (stream_of(task) != stream) continue;
        std::vector<CounterId> counters = counters_awaited(task);
        if (groups.size() == bounds.back() || groups.back().counters != counters)
          groups.push_back({static_cast<uint32_t>(starts.size()), 0, std::move(counters)});
        groups.back().count += 1;
        starts.push_back({add_section(task.memory), add_section(task.compute[stream])});
      }
      bounds.push_back(static_cast<uint32_t>(groups.size()));
    }
  }
}

}  // namespace headrace
