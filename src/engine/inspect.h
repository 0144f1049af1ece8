// Ways to look at a model other than generating from it: its program and its speed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "headrace/llm.h"
#include "models/config.h"

namespace headrace::llm {

/// A step with a KV cache of up to 4,096 positions for each of `batch` sequences. It is a decode step if
/// `tokens` is 0, or with `drafts` a round. Otherwise it is a mixed step of that many rows, and throws
/// InputError unless that is one of kMixedRows.
Graph example_graph(const Config& config, uint32_t batch, uint32_t tokens = 0, uint32_t drafts = 0);

/// What both benchmarks report.
struct ModelBench {
  uint64_t allocated_bytes = 0;             // everything on the device, which includes the next two
  uint64_t weight_bytes = 0, kv_bytes = 0;  // without padding; the cache's is its whole capacity
  std::vector<std::string> encodings;       // of the matrices, from the one that takes the most bytes down
  LLMInfo info;
  std::string trace;  // with LLMOptions::trace
};

struct PrefillBench : ModelBench {
  double ms = 0;
  std::vector<uint32_t> chunks;
};

/// Times a prompt of `tokens` tokens, from an empty cache to its first token, by the host's clock: the median
/// of a few, after one that compiles. The trace is of the last of the largest chunks. `when_ready` is
/// called after that first one.
PrefillBench bench_prefill(const std::filesystem::path& folder, const LLMOptions& options, uint32_t tokens,
                           const std::function<void()>& when_ready = {});

/// The trace is of the last step.
struct DecodeBench : ModelBench {
  double ms_per_step = 0;
  double predicted_ms_per_step = 0;
  uint64_t bytes_per_step = 0;   // the weights and cached positions that the average step must read
  double read_ceiling_gb_s = 0;  // measured in the same run
};

constexpr uint32_t kBenchSteps = 128;

/// Times kBenchSteps consecutive steps by the host's clock, sampling and token delivery included. There is a
/// sequence for each of `contexts`, whose steps are centred on that position, or start at 0 if it is too
/// near. If the options name a drafter or a number of drafts, each step is a round.
/// `when_ready` is called once the program has been compiled and the device is idle, before the warm-up.
DecodeBench bench_decode(const std::filesystem::path& folder, const LLMOptions& options,
                         std::span<const uint32_t> contexts, const std::function<void()>& when_ready = {});

}  // namespace headrace::llm
