#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <string>

#include "engine/session.h"
#include "support/checkpoints.h"

namespace headrace::llm {

/// A test model on a device, ready to generate.
struct Loaded {
  Loaded(Device& device, const TempFolder& folder, const LLMOptions& options = {})
      : model(device, folder.path(), options), session(model) {}
  Loaded(Device& device, const std::string& name, const LLMOptions& options = {})
      : Loaded(device, TestCheckpoint(config_of(name)), options) {}

  Generation generate(std::span<const int32_t> prompt, const GenerateOptions& options) {
    return session.stream(prompt, options, {});
  }

  Model model;
  Session session;
};

/// The measure of the accuracy gate, for one position. It is infinite if a logit is not finite.
inline double relative_error(std::span<const float> logits, std::span<const float> exact) {
  if (logits.size() != exact.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(logits[i] - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  return std::isfinite(error) ? std::sqrt(error / norm) : INFINITY;
}

/// The largest error of the rows of `logits`, whose positions start at `first`, as a share of what the gate
/// allows.
inline double gate_share(std::span<const float> logits, const Reference& reference, size_t first) {
  const size_t vocab = reference.logits.at(first).size();
  double largest = logits.empty() ? INFINITY : 0;
  for (size_t row = 0; row * vocab < logits.size(); ++row)
    largest = std::max(largest,
                       relative_error(logits.subspan(row * vocab, vocab), reference.logits.at(first + row)));
  return largest / (2 * reference.bf16_error);
}

/// At positions [prefilled, end).
inline double gate_share(Session& session, const Reference& reference, uint32_t prefilled, size_t end) {
  return gate_share(session.forced_logits(std::span(reference.tokens).first(end), prefilled), reference,
                    prefilled);
}

}  // namespace headrace::llm
