// Graphs to time, with tables that suit them.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "graph/graph.h"
#include "models/lora.h"

namespace headrace::bench {

using Tables = std::map<std::string, std::vector<int32_t>>;  // the words of one copy of each

/// Every step has the same tables. Other inputs are zero if they are i32, and otherwise random.
struct Workload {
  Graph graph;
  Tables tables;
  float deviation = 0;  // of the random inputs; 0: such that a product keeps its input's scale
  double flops = 0;     // of a step, if they are of interest
  std::string shape;    // names it among the results of tuning
};

/// A greedy decode step of sequences with these lengths. `owners` are as llm::share_parts gives them.
Workload decode_step(const llm::Config& config, std::span<const uint32_t> lengths,
                     std::span<const int32_t> owners = {}, const llm::Adaptation& adaptation = {});

/// The pages, positions and slots of `rows` tokens from position `start` on, in pages that lie in order.
Tables sequence_tables(uint32_t start, uint32_t rows, uint32_t page_rows);

/// The first chunk of a prompt, through at most `layers` of the model's.
Workload prefill_step(llm::Config config, uint32_t rows, uint32_t layers);

}  // namespace headrace::bench
