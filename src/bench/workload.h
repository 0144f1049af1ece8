// Graphs to time, with tables that suit them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "models/step.h"

namespace headrace::bench {

/// Every step has the same tables. Other inputs are zero if they are i32, and otherwise random.
struct Workload {
  Graph graph;
  llm::Tables tables;   // one copy of each
  float deviation = 0;  // of the random inputs; 0: such that a matmul keeps its input's scale
  double flops = 0;     // of a step, if they are of interest
  std::string shape;    // names it among the results of tuning
};

/// A greedy decode step of sequences with these lengths. `sequence_ids` are as llm::assign_splits gives them.
Workload decode_step(const llm::Config& config, std::span<const uint32_t> lengths,
                     std::span<const int32_t> sequence_ids = {}, const llm::LinearHook* hook = nullptr);

/// The pages, positions and KV slots of `rows` tokens from position `start` on, in pages that lie in order.
llm::Tables sequence_tables(uint32_t start, uint32_t rows, uint32_t page_rows);

/// The first chunk of a prompt, through at most `layers` of the model's layers.
Workload prefill_step(llm::Config config, uint32_t rows, uint32_t layers);

}  // namespace headrace::bench
