#pragma once

#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "isa/meaning.h"

namespace headrace::ops {

/// Adds a registered operator. A field that `attributes` leaves out has its default, unless the inputs decide
/// it.
Value apply(Graph& graph, std::string_view name, std::vector<Value> inputs, const Attributes& attributes,
            DType result);

}  // namespace headrace::ops
