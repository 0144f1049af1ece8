#pragma once

#include <cstdint>
#include <vector>

#include "base/json.h"

namespace headrace::llm {

/// The head / 2 frequencies that a config.json asks for, in either of its layouts: `rope_theta` beside
/// `rope_scaling`, or both in `rope_parameters`.
std::vector<float> rope_frequencies(const Json& config, uint32_t head, uint32_t max_positions);

}  // namespace headrace::llm
