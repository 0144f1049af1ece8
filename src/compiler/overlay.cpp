#include "compiler/overlay.h"

#include <algorithm>
#include <map>
#include <set>

namespace headrace::compiler {
namespace {

struct Root {
  std::set<Value> readers;
  std::map<Value, uint32_t> waits;  // how many of its tasks wait for each other root's counter
  uint32_t tasks = 0;
  std::vector<bool> follows;  // for each node, whether all its tasks are over before any of these stores
};

void add_task(const Task& task, PerNode<Root>& roots) {
  std::set<Value> awaited;
  for (const auto* part : {&task.operands, &task.body}) {
    for (const MemoryUop& load : *part) {
      if (!load.uop.is_memory()) continue;
      roots[load.data].readers.insert(task.root);
      if (load.uop.memory.wait != kNone) awaited.insert(load.data);
    }
  }
  roots[task.root].tasks += 1;
  for (const Value input : awaited) roots[task.root].waits[input] += 1;
}

void find_order(const Graph& graph, PerNode<Root>& roots) {
  const size_t nodes = graph.nodes().size();
  for (uint32_t number = 0; number < nodes; ++number) {
    Root& root = roots[Value{number}];
    root.follows.resize(nodes);
    for (const auto& [input, tasks] : root.waits) {
      if (tasks != root.tasks) continue;
      for (uint32_t earlier = 0; earlier < number; ++earlier) {
        if (roots[input].follows[earlier]) root.follows[earlier] = true;
      }
      root.follows[static_cast<size_t>(input)] = true;
    }
  }
}

}  // namespace

void overlay(const Graph& graph, const std::vector<Task>& tasks, Program& program) {
  std::map<uint16_t, std::set<Value>> stacks;  // in the order of their planes
  for (const Task& task : tasks) {
    const uint16_t tensor = task.results.front().uop.memory.tensor;
    if (graph[task.root].shape.is_tall() && program.tensors[tensor].role == Role::kScratch)
      stacks[tensor].insert(task.root);
  }
  if (stacks.empty() || program.streams != 1) return;

  PerNode<Root> roots(graph);
  for (const Task& task : tasks) add_task(task, roots);
  find_order(graph, roots);
  const auto collide = [&](Value earlier, Value later) {
    return !std::ranges::all_of(roots[earlier].readers, [&](Value reader) {
      return roots[later].follows[static_cast<size_t>(reader)];
    });
  };
  for (const auto& [tensor, planes] : stacks)
    program.tensors[tensor].layout.overlaid =
        planes.size() > 1 && std::ranges::adjacent_find(planes, collide) == planes.end();
}

}  // namespace headrace::compiler
