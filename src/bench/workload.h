// Graphs to time, with tables that suit them.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "llm/config.h"

namespace headrace::bench {

/// Every step has the same tables. Those that are not listed are zero, and all other inputs are random.
struct Workload {
  Graph graph;
  std::map<std::string, std::vector<int32_t>> tables;  // one copy of each
};

/// A greedy decode step of sequences with these lengths. `owners` are as llm::share_parts gives them.
Workload decode_step(const llm::Config& config, std::span<const uint32_t> lengths,
                     std::span<const int32_t> owners = {});

}  // namespace headrace::bench
