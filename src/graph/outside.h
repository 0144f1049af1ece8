#pragma once

#include <algorithm>

#include "graph/op.h"
#include "isa/operator.h"

namespace headrace {

/// Whether a node has a registered operator that is not built in.
inline bool has_outside_operator(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node& node) {
    const OperatorInfo* const info = node.op ? find_operator(node.op->name()) : nullptr;
    return info != nullptr && !info->is_built_in();
  });
}

}  // namespace headrace
