#pragma once

#include "compiler/plan.h"
#include "graph/op.h"

namespace headrace::compiler {

/// Replaces each node by the decomposition that the plan picks from its operator's. This is the only algebra
/// that the compiler does, and the checker starts from its result.
inline Graph rewrite(const Graph& graph, const Plan& plan) {
  return graph.rebuilt([&](Graph& copy, const Node& node) {
    if (const std::string& label = plan.of(node).decomposition; !label.empty()) {
      for (const Decomposition& offered : node.op->decompositions(node.shape)) {
        if (offered.label == label) return offered.build(copy, node);
      }
    }
    return copy.add(node.op, node.inputs, node.shape);
  });
}

}  // namespace headrace::compiler
