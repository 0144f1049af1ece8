// What tasks do with each result in global memory, and the kind of dependency that suits that.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "compiler/options.h"
#include "compiler/task.h"

namespace headrace::compiler {

struct Traffic {
  bool loaded = false;
  bool needs_counter = false;  // it is read as tiles, or by an index
  Region largest_load;
  std::optional<Value> indexes;  // if it is an index: the value that it indexes
};

inline void add_traffic(const Task& task, PerNode<Traffic>& traffic) {
  task.for_each_load([&](const MemoryUop& load) {
    const MemoryFields& fields = load.uop.memory;
    Traffic& own = traffic[load.data];
    own.loaded = true;
    if (load.index) traffic[*load.index].indexes = load.data;
    own.needs_counter |= load.loads_tiles() || load.index || fields.index != kNone;
    if (uint64_t{fields.rows} * fields.cols > uint64_t{own.largest_load.rows} * own.largest_load.cols)
      own.largest_load = {.rows = fields.rows, .cols = fields.cols};
  });
}

/// Polling the data saves a counter's round trip and its fences, but is slower for each byte.
inline bool goes_by_handoff(const Node& node, const Traffic& traffic, const CompileOptions& options) {
  const bool is_output = std::ranges::count(node.sinks, false, &Sink::next) != 0;
  if (!node.op || is_output || traffic.needs_counter || node.shape.dtype > DType::kF32) return false;
  if (node.shape.is_tall() || node.op->grain.gives_tiles() || node.op->stores_itself) return false;
  const Region& load = traffic.largest_load;
  const Terms edge = edge_terms(uint64_t{load.rows} * load.cols * bytes_of(node.shape.dtype), load.rows);
  return options.handoffs.value_or(dot(options.costs.handoff, edge) <= dot(options.costs.counter, edge));
}

}  // namespace headrace::compiler
