#include <fmt/format.h>

#include <array>
#include <map>

#include "compiler/passes.h"
#include "isa/text.h"

namespace headrace::compiler {
namespace {

std::string node_text(const Graph& graph, Value value) {
  return fmt::format("node {} {}", static_cast<uint32_t>(value), graph[value].name);
}

std::string task_text(const Graph& graph, const Task& task) {
  const auto [row, rows, col, cols] = task.region;
  return fmt::format("stage {}, {} {}, stream {}: {}[{}:{}, {}:{}]", task.stage,
                     task.is_claimed ? "pool" : "core", task.is_claimed ? task.pool : task.core, task.stream,
                     node_text(graph, task.root), row, row + rows, col, col + cols);
}

std::string uops_text(const Program& program, const std::vector<Uop>& uops) {
  std::string text;
  for (const Uop& uop : uops) text += fmt::format("  {}\n", to_text(program, uop));
  return text;
}

}  // namespace

std::string dump(const Graph& graph) {
  Program program{.tensors = graph.tensors()};
  declare_meaning(graph, program);
  return to_text(program);
}

std::string dump(const Graph& graph, const Homes& homes) {
  constexpr std::array kWords{"unused", "source", "arena", "global"};
  std::string text;
  for (const Value value : values_of(graph)) {
    const Home home = homes[value];
    text += fmt::format("{}: {}{}\n", node_text(graph, value), kWords.at(static_cast<size_t>(home.where)),
                        home.tiled ? ", streamed" : "");
  }
  return text;
}

std::string dump(const Graph& graph, const std::vector<Stage>& stages) {
  std::string text;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (const Tiling& tiling : stages[stage]) {
      text += fmt::format("stage {}: {} in {} strips of {}x{}, from worker {}\n", stage,
                          node_text(graph, tiling.root), tiling.strips, tiling.height, tiling.width,
                          tiling.first_worker);
    }
  }
  return text;
}

std::string dump(const Graph& graph, const std::vector<Task>& tasks) {
  struct Lifetime {
    double from = 0, to = 0;
  };
  std::map<Value, Lifetime> lifetimes;
  std::string text;
  for (const Task& task : tasks) {
    text += fmt::format("{}, {} bytes of arena, loads", task_text(graph, task), task.arena_bytes);
    for (size_t i = 0; i < task.operands.size(); ++i)
      text += fmt::format(" {}{}", graph[task.operands[i].data].name, task.is_hoisted(i) ? "(early)" : "");
    const auto& [matrix_ns, vector_ns, streamed_bytes, placed_bytes, placed_rows] = task.needs;
    text += fmt::format(
        "; needs {:.0f} ns of matrix, {:.0f} of vector and {} bytes of copy; issue {:.0f}, start {:.0f}, end "
        "{:.0f}\n",
        matrix_ns, vector_ns, streamed_bytes + placed_bytes, task.planned.issue, task.planned.start,
        task.planned.end);
    Lifetime& own = lifetimes.try_emplace(task.root, Lifetime{task.planned.start}).first->second;
    own = {std::min(own.from, task.planned.start), std::max(own.to, task.planned.end)};
    task.for_each_load([&](const MemoryUop& load) {
      const auto input = lifetimes.find(load.awaited());
      if (input != lifetimes.end()) input->second.to = std::max(input->second.to, task.planned.end);
    });
  }
  for (const auto& [root, lifetime] : lifetimes)
    text +=
        fmt::format("{} lives from {:.0f} to {:.0f}\n", node_text(graph, root), lifetime.from, lifetime.to);
  return text;
}

std::string dump(const Graph& graph, const std::vector<Task>& tasks, const std::vector<TaskCode>& codes,
                 const Program& program) {
  std::string text;
  for (size_t i = 0; i < tasks.size(); ++i) {
    text += fmt::format("{}\n{}{}", task_text(graph, tasks[i]), uops_text(program, codes[i].memory),
                        uops_text(program, codes[i].compute));
  }
  return text;
}

std::string dump(const std::vector<Section>& memory, const Program& program) {
  std::string text;
  for (size_t core = 0; core < memory.size(); ++core) {
    text += fmt::format("core {}\n", core);
    for (const std::vector<Uop>& piece : memory[core]) text += uops_text(program, piece);
  }
  return text;
}

std::string dump(const Program& program) { return to_text(program); }

}  // namespace headrace::compiler
