#include "compiler/dump.h"

#include <fmt/format.h>

#include <array>

#include "graph/declare.h"
#include "isa/text.h"

namespace headrace::compiler {
namespace {

std::string node_text(const Graph& graph, Value value) {
  return fmt::format("node {} {}", static_cast<uint32_t>(value), graph[value].name);
}

std::string task_text(const Graph& graph, const Task& task) {
  const auto [row, rows, col, cols] = task.region;
  return fmt::format("stage {}, core {}, stream {}: {}[{}:{}, {}:{}]", task.stage, task.core, task.stream,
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
  for (uint32_t number = 0; number < graph.nodes().size(); ++number) {
    const Home home = homes[Value{number}];
    text += fmt::format("{}: {}{}\n", node_text(graph, Value{number}),
                        kWords.at(static_cast<size_t>(home.where)), home.tiled ? ", streamed" : "");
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
  std::string text;
  for (const Task& task : tasks) {
    text += fmt::format("{}, {} bytes of arena, loads", task_text(graph, task), task.arena_bytes);
    for (size_t i = 0; i < task.operands.size(); ++i)
      text += fmt::format(" {}{}", graph[task.operands[i].data].name, task.is_hoisted(i) ? "(early)" : "");
    text += '\n';
  }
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
