// Checks for operators' shape rules.
#pragma once

#include <string_view>

#include "graph/graph.h"
#include "isa/require.h"

namespace headrace {

inline void expect_shape(std::string_view op, const Node& operand, const Shape& expected) {
  const Shape& shape = operand.shape;
  require(shape == expected, "{}: `{}` is {} [{}, {}]; expected {} [{}, {}]", op, operand.name,
          name_of(shape.dtype), shape.rows, shape.cols, name_of(expected.dtype), expected.rows,
          expected.cols);
}

inline void expect_floats(std::string_view op, const Node& operand, DType result) {
  require(operand.shape.dtype != DType::kI32, "{}: `{}` is i32; expected bf16 or f32", op, operand.name);
  require(result != DType::kI32, "{}: the result must be bf16 or f32", op);
}

/// The precondition that every element of a table is from 0 to `limit` - 1.
inline InRange all_below(const Graph& graph, Value table, uint32_t limit) {
  const Shape& shape = graph[table].shape;
  return {.table = graph.table(table),
          .rows = shape.rows,
          .cols = shape.cols,
          .most = static_cast<int32_t>(limit - 1)};
}

}  // namespace headrace
