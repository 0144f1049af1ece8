#pragma once

#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "isa/meaning.h"

namespace headrace::ops {

/// Adds a registered operator. A field that neither `attributes` nor the inputs decide has its default.
Value apply(Graph& graph, std::string_view name, std::vector<Value> inputs, const Attributes& attributes,
            DType result);

}  // namespace headrace::ops
