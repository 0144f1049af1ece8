// The results of the passes, for people. Only a whole program's text is a format.
#pragma once

#include <string>
#include <vector>

#include "compiler/slots.h"
#include "compiler/tile.h"

namespace headrace::compiler {

std::string dump(const Graph& graph);
std::string dump(const Graph& graph, const Homes& homes);
std::string dump(const Graph& graph, const std::vector<Stage>& stages);
std::string dump(const Graph& graph, const std::vector<Task>& tasks);
std::string dump(const Graph& graph, const std::vector<Task>& tasks, const std::vector<TaskCode>& codes,
                 const Program& program);
std::string dump(const std::vector<Section>& memory, const Program& program);
std::string dump(const Program& program);

}  // namespace headrace::compiler
