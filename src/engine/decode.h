#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/kv_splits.h"
#include "engine/model.h"
#include "engine/pipeline.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// The steps up to where the longest sequence reaches a multiple of 256. There the device drains, and parts
/// are shared out again. So the sharing, and with it every bit of a result, depends on the lengths alone and
/// not on where a run began.
constexpr uint32_t stretch_from(uint32_t longest) { return 256 - longest % 256; }

/// The rows of the program that the engine runs for this many.
constexpr uint32_t batch_for(uint32_t rows) { return std::bit_ceil(rows); }

/// The message for a step that drew ops::kNoToken.
std::string not_finite_at(uint32_t position);

/// Draws tokens for up to a fixed number of sequences, each at its own position.
class Decode {
 public:
  struct Row {
    Sequence* sequence = nullptr;
    int32_t token = 0;  // the first step's input, which is not yet in the sequence
    ops::SampleSettings settings;
    std::vector<float>* logits = nullptr;  // if given, each step appends the row's to it
  };

  /// Takes a step's tokens, one for each row, and returns whether to go on.
  using Listener = std::function<bool(std::span<const int32_t>)>;

  /// Without a `rule`, it takes the one that suits the device. `listed` is as in an Adaptation.
  Decode(Model& model, uint32_t batch, const std::optional<SplitRule>& rule = {}, const Bank* bank = nullptr,
         uint32_t listed = 0);

  /// Runs up to `steps` steps, each of which appends its inputs to the sequences. A row whose logits are not
  /// finite gets ops::kNoToken, and if the listener goes on from there, this throws DeviceError.
  void run(std::span<const Row> rows, uint32_t steps, const Listener& listener);

  /// One step, for its logits alone.
  std::vector<float> logits(std::span<const Row> rows);

  std::string trace() { return current_->trace(); }

 private:
  /// Of the whole batch, after `more` steps. The rows that have no sequence stay at position 0.
  std::vector<uint32_t> lengths_of(std::span<const Row> rows, uint32_t more = 0) const;
  /// The tables that hold for a stretch of steps, and those of its steps [first, first + count).
  void write_rows(std::span<const Row> rows, std::span<const int32_t> tokens,
                  std::span<const int32_t> owners);
  void write_steps(std::span<const Row> rows, std::span<const int32_t> owners,
                   std::span<const uint32_t> starts, uint32_t first, uint32_t count);
  void read_results(std::span<const Row> rows, std::span<int32_t> tokens);

  uint32_t batch_, vocab_, page_rows_;
  SplitRule rule_;
  Pipeline whole_;
  std::optional<Pipeline> split_;  // if the context is long enough for it ever to be used
  Pipeline* current_ = &whole_;
};

}  // namespace headrace::llm
