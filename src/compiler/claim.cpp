#include "compiler/claim.h"

#include <algorithm>
#include <set>

#include "compiler/jobs.h"
#include "compiler/needs.h"
#include "isa/require.h"

namespace headrace::compiler {
namespace {

bool depends_on_data(const MemoryUop& load) {
  return load.uop.opcode == Opcode::kLoadPicked || load.uop.opcode == Opcode::kLoadPages;
}

bool can_be_claimed(const Task& task) {
  std::set<std::pair<uint16_t, uint16_t>> counters;
  task.for_each_load([&](const MemoryUop& load) {
    if (load.uop.memory.wait != kNone) counters.insert({load.uop.memory.wait, load.uop.memory.plane});
  });
  return task.results.size() == 1 && counters.size() <= kMaxTaskWaits;
}

/// Gives each root the earliest phase that is not before the phases of its inputs.
PerNode<uint32_t> phases_of(const Draft& draft, const std::vector<Task>& tasks) {
  struct Root {
    std::set<Value> inputs;
    bool is_marked = false, is_barred = false;
  };
  std::map<Value, Root> roots;
  for (const Task& task : tasks) {
    Root& root = roots[task.root];
    task.for_each_load([&](const MemoryUop& load) { root.inputs.insert(load.awaited()); });
    root.is_marked |= task.is_claimed;
    root.is_barred |= task.is_claimed && !can_be_claimed(task);
  }
  PerNode<uint32_t> phases(draft.graph);
  for (const auto& [value, root] : roots) {
    const Node& node = draft.graph[value];
    require(!root.is_barred || !draft.plan.placing_of(node).claimed,
            "`{}` cannot be claimed: a task in a pool has one store, and waits for at most {} results",
            node.name, kMaxTaskWaits);
    uint32_t& phase = phases[value];
    for (const Value input : root.inputs) phase = std::max(phase, phases[input]);
    if ((phase % 2 == 1) != (root.is_marked && !root.is_barred)) phase += 1;
  }
  return phases;
}

}  // namespace

void mark_claimed(const Draft& draft, std::vector<Task>& tasks) {
  if (draft.plan.sharing().policy != Policy::kReady) return;
  for (Task& task : tasks) {
    task.is_claimed = std::ranges::any_of(task.body, depends_on_data) ||
                      draft.plan.placing_of(draft.graph[task.root]).claimed;
  }
}

void form_pools(const Draft& draft, std::vector<Task>& tasks) {
  if (std::ranges::none_of(tasks, &Task::is_claimed)) return;
  const PerNode<uint32_t> phases = phases_of(draft, tasks);
  const Jobs jobs(draft.graph, draft.homes);
  std::vector<double> work(jobs.count);
  for (Task& task : tasks) {
    task.is_claimed = phases[task.root] % 2 == 1;
    task.pool = phases[task.root] / 2;
    work[jobs.numbers[task.root]] += nanoseconds(task.needs, draft.machine, draft.plan.options().costs);
  }
  std::ranges::stable_sort(tasks, {}, [&](const Task& task) {
    return std::pair{phases[task.root], task.is_claimed ? work[jobs.numbers[task.root]] : 0};
  });
}

void take_pools(const std::vector<Task>& tasks, uint32_t cores, std::vector<TaskCode>& codes,
                Program& program) {
  std::vector<TaskCode> placed;
  for (size_t i = 0; i < tasks.size(); ++i) {
    TaskCode& code = codes[i];
    if (!tasks[i].is_claimed) {
      placed.push_back(std::move(code));
      continue;
    }
    if (program.pools() == tasks[i].pool) {
      const Uop claim(Opcode::kClaim, ControlFields{.immediate = static_cast<int32_t>(tasks[i].pool)});
      for (uint32_t core = 0; core < cores; ++core) {
        placed.push_back({.memory = {claim}, .compute = {claim}, .core = core});
        if (program.streams > 1) placed.push_back({.compute = {claim}, .core = core, .stream = 1});
      }
    }
    link_loops(code.memory);
    link_loops(code.compute);
    PooledTask& pooled = program.tasks.emplace_back();
    pooled.pool = tasks[i].pool;
    pooled.memory = std::move(code.memory);
    pooled.compute.resize(program.streams);
    pooled.compute[code.stream] = std::move(code.compute);
  }
  codes = std::move(placed);
}

}  // namespace headrace::compiler
