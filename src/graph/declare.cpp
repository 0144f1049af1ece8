#include "graph/declare.h"

#include "graph/op.h"

namespace headrace {

void declare_meaning(const Graph& graph, Program& program) {
  program.preconditions = graph.preconditions();
  for (const Node& node : graph.nodes()) {
    NodeDecl& decl = program.nodes.emplace_back();
    if (!node.op) {
      decl = {.tensor = static_cast<uint16_t>(node.plane.tensor), .plane = node.plane.number};
      continue;
    }
    decl = {.op = std::string(node.op->name),
            .name = node.name,
            .dtype = node.shape.dtype,
            .rows = node.shape.rows,
            .cols = node.shape.cols,
            .attributes = node.op->attributes};
    for (const Value input : node.inputs) decl.inputs.push_back(static_cast<uint32_t>(input));
    for (const Sink& sink : node.sinks) {
      (sink.next ? decl.to_next : decl.to).push_back(static_cast<uint16_t>(sink.tensor));
    }
  }
}

}  // namespace headrace
