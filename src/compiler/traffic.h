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
  uint64_t polled_bytes =
      0;              // by the task that loads most of it, with the other parts if it is one of several
  uint32_t rows = 0;  // of that load
  std::optional<Value> indexes;  // if it is an index: the value that it indexes
};

/// Whether it is of a part of a product that is cut along K.
inline bool loads_part(const Graph& graph, const MemoryUop& load) {
  return graph[load.data].op && graph[load.data].op->grain.apart;
}

inline uint32_t parts_loaded_by(const Graph& graph, const Task& task) {
  return static_cast<uint32_t>(
      std::ranges::count_if(task.operands, [&](const MemoryUop& load) { return loads_part(graph, load); }));
}

inline void add_traffic(const Graph& graph, const Task& task, PerNode<Traffic>& traffic) {
  const uint32_t parts = parts_loaded_by(graph, task);
  task.for_each_load([&](const MemoryUop& load) {
    const MemoryFields& fields = load.uop.memory;
    Traffic& own = traffic[load.data];
    own.loaded = true;
    if (load.index) traffic[*load.index].indexes = load.data;
    own.needs_counter |= load.loads_tiles() || load.index || fields.index != kNone;
    const uint64_t bytes = uint64_t{fields.rows} * fields.cols * bytes_of(graph[load.data].shape.dtype) *
                           (loads_part(graph, load) ? std::max(parts, 1U) : 1);
    if (bytes <= own.polled_bytes) return;
    own.polled_bytes = bytes;
    own.rows = fields.rows;
  });
}

/// Polling the data saves a counter's round trip and its fences, but is slower for each byte.
inline bool goes_by_handoff(const Node& node, const Traffic& traffic, const CompileOptions& options) {
  const bool is_output = std::ranges::count(node.sinks, false, &Sink::next) != 0;
  if (!node.op || is_output || traffic.needs_counter || node.shape.dtype > DType::kF32) return false;
  if (node.shape.is_tall() || node.op->grain.gives_tiles() || node.op->stores_itself) return false;
  // Each core has parts of its own, which copies bring much sooner than they do a result that all cores load.
  constexpr uint64_t kMostPolledParts = 8 * 1024;
  if (!options.handoffs && node.op->grain.apart && traffic.polled_bytes > kMostPolledParts) return false;
  const Terms edge = edge_terms(traffic.polled_bytes, traffic.rows);
  return options.handoffs.value_or(dot(options.costs.handoff, edge) <= dot(options.costs.counter, edge));
}

}  // namespace headrace::compiler
