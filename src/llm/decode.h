#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llm/model.h"
#include "llm/pipeline.h"
#include "llm/split.h"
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

  /// Without a `rule`, it takes the one that suits the device.
  Decode(Model& model, uint32_t batch, const std::optional<SplitRule>& rule = {});

  /// Runs up to `steps` steps, each of which appends its inputs to the sequences. If `logits` is given,
  /// each step appends [rows, vocab] to it. Throws DeviceError if a row's logits are not finite.
  void run(std::span<const Row> rows, uint32_t steps, const Listener& listener,
           std::vector<float>* logits = nullptr);

  /// One step, for its logits alone.
  std::vector<float> logits(std::span<const Row> rows);

  std::string trace() { return current_->trace(); }

 private:
  /// The tables that hold for a stretch of steps, and those of its steps [first, first + count).
  void write_rows(std::span<const Row> rows, std::span<const int32_t> tokens,
                  std::span<const int32_t> owners);
  void write_steps(std::span<const Row> rows, std::span<const int32_t> owners,
                   std::span<const uint32_t> starts, uint32_t first, uint32_t count);
  void read_results(std::span<const Row> rows, std::span<int32_t> tokens, std::vector<float>* logits);

  uint32_t batch_, vocab_, page_rows_;
  SplitRule rule_;
  Pipeline whole_;
  std::optional<Pipeline> split_;  // if the context is long enough for it ever to be used
  Pipeline* current_ = &whole_;
};

}  // namespace headrace::llm
