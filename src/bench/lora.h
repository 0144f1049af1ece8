// Times adapters as the engine applies them to a batch, beside the fixed schedule of "S-LoRA: Serving
// Thousands of Concurrent LoRA Adapters". There each row has a shrink and an expand of its own, and neither
// overlaps the base matmul. Both run on the same handlers.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/stopwatch.h"
#include "models/config.h"

namespace headrace::bench {

/// Adapters of one rank on every projection, of which adapter i has `rows[i]` rows of a batch.
struct Mix {
  std::vector<uint32_t> rows;
  uint32_t rank = 0;
  bool is_fixed = false;
};

/// A decode step at context 128.
Workload adapted_step(const llm::Config& config, const Mix& mix);

/// In milliseconds.
struct MixTimes {
  std::vector<uint32_t> rows;
  double step = 0, fixed_step = 0;
  double alone = 0, fixed_alone = 0;  // the shrinks and expands of a step, in its order, and nothing else
};

struct LoraBench {
  double base_step = 0;
  std::vector<MixTimes> mixes;  // from an adapter for each row to the most skewed
};

LoraBench bench_lora(Stopwatch& stopwatch, const llm::Config& config, uint32_t batch, uint32_t rank);

}  // namespace headrace::bench
