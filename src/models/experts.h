// The block for a mixture of experts.
#pragma once

#include "models/blocks.h"

namespace headrace::llm {

/// A gated MLP for each expert, as Config::experts describes them. The experts of `down` lie side by side.
struct MixtureOfExperts {
  Param router, gate, up, down;

  Value operator()(StepBuilder& step, Value x) const;
};

/// The most tokens of a step that can be dispatched to their experts. Some shapes allow none.
uint32_t most_dispatched_rows(const Config& config);

}  // namespace headrace::llm
