// The block for a mixture of experts.
#pragma once

#include "models/blocks.h"

namespace headrace::llm {

/// A gated MLP for each expert, as Config::experts describes them. The experts of `down` lie side by side.
struct MixtureOfExperts {
  Param router, gate, up, down;

  Value operator()(StepBuilder& step, Value x) const;
};

/// Whether the tokens of a long prefill chunk can be dispatched to their experts.
bool can_dispatch(const Experts& experts);

}  // namespace headrace::llm
