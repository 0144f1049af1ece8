// How a prompt is cut into steps. No device is involved.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "compiler/costs.h"
#include "isa/footprint.h"

namespace headrace::llm {

/// The rows that a step can have. Each size is a program.
constexpr std::array<uint32_t, 6> kChunkRows{kAttentionMaxFresh, 128, 256, 512, 1024, 2048};

struct ChunkRule {
  double free_rows = 0;    // whose arithmetic takes as long as reading the weights, which every step must
  uint32_t most_rows = 0;  // beyond which a step gains nothing
};

ChunkRule chunk_rule(const Costs& costs, const Machine& machine);

/// The quickest steps for `tokens`, from the tallest down. The last is filled up with dead rows. Unless it is
/// of the least size, those take positions too, of which there is `room` for all rows together.
std::vector<uint32_t> chunks_for(const ChunkRule& rule, uint32_t tokens, uint32_t room);

}  // namespace headrace::llm
