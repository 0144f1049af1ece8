#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "llm/model.h"
#include "llm/pipeline.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// Draws tokens for a fixed number of sequences, each at its own position.
class Decode {
 public:
  struct Row {
    Sequence* sequence = nullptr;
    int32_t token = 0;  // the first step's input, which is not yet in the sequence
    ops::SampleSettings settings;
  };

  /// Takes a step's tokens, one for each row, and returns whether to go on.
  using Listener = std::function<bool(std::span<const int32_t>)>;

  Decode(Model& model, uint32_t batch);

  /// Runs up to `steps` steps, each of which appends its inputs to the sequences. If `logits` is given,
  /// each step appends [rows, vocab] to it. Throws DeviceError if a row's logits are not finite.
  void run(std::span<const Row> rows, uint32_t steps, const Listener& listener,
           std::vector<float>* logits = nullptr);

  /// One step, for its logits alone.
  std::vector<float> logits(std::span<const Row> rows);

  std::string trace() { return pipeline_.trace(); }

 private:
  uint32_t batch_, vocab_;
  Pipeline pipeline_;
};

}  // namespace headrace::llm
