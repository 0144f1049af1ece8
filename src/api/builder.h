// What a public graph and its values share. In this namespace, the compiler's types of the same names are
// qualified.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "graph/graph.h"
#include "headrace/graph.h"

namespace headrace::graph {

using NodeId = headrace::Value;

constexpr headrace::DType inner(DType dtype) { return static_cast<headrace::DType>(dtype); }
constexpr DType outer(headrace::DType dtype) { return static_cast<DType>(dtype); }
static_assert(inner(DType::kBf16) == headrace::DType::kBf16 && inner(DType::kF32) == headrace::DType::kF32 &&
              inner(DType::kI32) == headrace::DType::kI32);

/// Such as `bf16 [1, 4096]`.
std::string text_of(const Shape& shape);

/// A step reads one copy of a state, and writes the other. Only one is left once an operator updates it.
constexpr uint32_t kStateCopies = 2;

inline bool is_state(const TensorDecl& tensor) { return tensor.layout.copies == kStateCopies; }

class Builder : public std::enable_shared_from_this<Builder> {
 public:
  headrace::Graph graph;

  /// Each throws InputError, naming the operator `op`, unless the value is of some graph, or of this one.
  static Builder& of(std::string_view op, const Value& value);
  NodeId node_of(std::string_view op, const Value& value) const;

  Value value_of(NodeId node);
  Shape shape_of(NodeId node) const;

  /// Adds the public operator `op`. `add(graph, nodes, dtype)` returns its result, and may add other nodes
  /// first.
  template <class Add>
  Value build(std::string_view op, const std::vector<Value>& operands, Graph::Result dtype, Add add) {
    std::vector<NodeId> nodes;
    nodes.reserve(operands.size());
    for (const Value& operand : operands) nodes.push_back(node_of(op, operand));
    const NodeId result = add(graph, nodes, dtype ? inner(*dtype) : promoted(nodes));
    return value_of(graph.named(default_name(op, nodes), result));
  }

 private:
  headrace::DType promoted(const std::vector<NodeId>& nodes) const;

  /// Nodes of one name get one tiling, and can be rolled into a loop. So those of one operator share a name
  /// if their operands are alike, as in the layers of a model: `linear`, `linear_2` and so on.
  std::string default_name(std::string_view op, const std::vector<NodeId>& nodes);

  using OperandShapes = std::vector<std::tuple<DType, uint32_t, uint32_t>>;
  std::map<std::string, std::map<OperandShapes, size_t>> variants_;  // numbered, for each operator
};

}  // namespace headrace::graph
