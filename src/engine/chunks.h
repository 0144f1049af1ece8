// How a prompt is cut into prefill chunks. No device is involved.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "compiler/costs.h"
#include "isa/footprint.h"

namespace headrace::llm {

/// The rows that a chunk can have. Each size is a program.
constexpr std::array<uint32_t, 6> kChunkRows{kAttentionMaxFresh, 128, 256, 512, 1024, 2048};

struct ChunkRule {
  double free_rows = 0;    // the rows whose arithmetic takes as long as a step needs to read the weights
  uint32_t most_rows = 0;  // a larger chunk gains nothing
};

ChunkRule chunk_rule(const Costs& costs, const Machine& machine);

/// The quickest chunks for `tokens`, from the largest down. The last is filled up with padding. Unless that
/// chunk has the smallest size, its padding takes KV positions too, so all rows together must fit `room`.
std::vector<uint32_t> chunks_for(const ChunkRule& rule, uint32_t tokens, uint32_t room);

}  // namespace headrace::llm
