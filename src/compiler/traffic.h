// What tasks do with each result in global memory, and the kind of dependency that suits that.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "compiler/options.h"
#include "compiler/task.h"

namespace headrace::compiler {

struct Traffic {
  uint32_t stores = 0;  // to the node's home
  bool loaded = false, tiled = false;
  Region largest_load;
  std::optional<Value> picks;  // the source whose slabs it lists
};

inline void add_traffic(const Task& task, PerNode<Traffic>& traffic) {
  for (const auto* part : {&task.operands, &task.body}) {
    for (const MemoryUop& load : *part) {
      if (!load.uop.is_memory()) continue;
      const MemoryFields& fields = load.uop.memory;
      Traffic& own = traffic[load.data];
      own.loaded = true;
      if (load.index) traffic[*load.index].picks = load.data;
      own.tiled |= load.loads_tiles();
      if (uint64_t{fields.rows} * fields.cols > uint64_t{own.largest_load.rows} * own.largest_load.cols)
        own.largest_load = {.rows = fields.rows, .cols = fields.cols};
    }
  }
  traffic[task.root].stores += 1;
}

/// Polling the data saves a counter's round trip and its fences, but is slower for each byte.
inline bool goes_by_handoff(const Node& node, const Traffic& traffic, const CompileOptions& options) {
  const bool is_output = std::ranges::count(node.sinks, false, &Sink::next) != 0;
  if (!node.op || is_output || traffic.tiled || node.shape.dtype == DType::kI32) return false;
  if (node.shape.is_tall() || node.op->grain().gives_tiles()) return false;
  const Region& load = traffic.largest_load;
  const Terms edge = edge_terms(uint64_t{load.rows} * load.cols * bytes_of(node.shape.dtype), load.rows);
  return options.handoffs.value_or(dot(options.costs.handoff, edge) <= dot(options.costs.counter, edge));
}

}  // namespace headrace::compiler
