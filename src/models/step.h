// A decoder-only transformer as graphs. The supported architectures differ only in their Config.
#pragma once

#include <cstdint>

#include "checkpoint/config.h"
#include "graph/graph.h"
#include "models/capacity.h"
#include "models/lora.h"

namespace headrace::llm {

constexpr uint32_t kMaxBatch = 64;
constexpr uint32_t kMaxChunkRows = 2048;

/// The copies of each tensor that changes from step to step.
constexpr uint32_t kRingSteps = 64;

/// The graphs' tensors, besides those of weights_of(), factors_of() and LowRank.
namespace tensors {
constexpr const char* kCache = "kv_cache";           // cache_layout()
constexpr const char* kFrequencies = "frequencies";  // f32 [1, head / 2]
constexpr const char* kPages = "pages";              // i32 [sequences, pages of a whole context]
constexpr const char* kTokens = "tokens";            // a ring of i32 [rows, 1], as are the next three
constexpr const char* kPositions = "positions";
constexpr const char* kSlots = "slots";
constexpr const char* kSampled = "sampled";
constexpr const char* kSettings = "settings";     // an ops::SampleSettings for each row
constexpr const char* kLogits = "logits";         // f32 [rows, vocab]
constexpr const char* kPartPages = "part_pages";  // an ops::KvParts, with the next two; the spans are a ring
constexpr const char* kSpans = "spans";
constexpr const char* kOwners = "owners";
}  // namespace tensors

Layout frequencies_layout(const Config& config);

/// Throws InputError unless a decode step can have this many rows.
void require_batch(uint32_t batch);

/// One token of each of `batch` sequences. The tokens drawn are the next step's input.
/// If `parts` is not zero, layers without a window attend in that many parts.
Graph decode_graph(const Config& config, const Capacity& capacity, uint32_t batch, uint32_t parts = 0,
                   const Adaptation& adaptation = {});

/// Consecutive tokens of one sequence. Its only effect is on the cache.
Graph prefill_graph(const Config& config, const Capacity& capacity, uint32_t rows,
                    const Adaptation& adaptation = {});

uint32_t most_chunk_rows(const Config& config);

}  // namespace headrace::llm
