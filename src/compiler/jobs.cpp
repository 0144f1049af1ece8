#include "compiler/jobs.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace headrace::compiler {

Jobs::Jobs(const Graph& graph, const Homes& homes) : numbers(graph) {
  std::vector<uint32_t> earlier(
      graph.nodes().size());  // union-find: each node points to an earlier one of its job
  std::iota(earlier.begin(), earlier.end(), 0);
  const auto first_of = [&](uint32_t node) {
    while (earlier[node] != node) node = earlier[node] = earlier[earlier[node]];
    return node;
  };
  const auto is_computed = [&](Value value) {
    return graph[value].op && homes[value].where != Where::kUnused;
  };

  for (uint32_t node = 0; node < earlier.size(); ++node) {
    for (const Value input : graph[Value{node}].inputs) {
      if (!is_computed(Value{node}) || !is_computed(input)) continue;
      const uint32_t own = first_of(node), other = first_of(static_cast<uint32_t>(input));
      earlier[std::max(own, other)] = std::min(own, other);
    }
  }
  for (uint32_t node = 0; node < earlier.size(); ++node) {
    if (is_computed(Value{node}))
      numbers[Value{node}] = first_of(node) == node ? count++ : numbers[Value{first_of(node)}];
  }
}

}  // namespace headrace::compiler
