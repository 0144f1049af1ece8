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
#include "engine/step_runner.h"
#include "ops/sample/rule.h"

namespace headrace::llm {

/// A multi-step run ends when the longest sequence reaches a multiple of 256. There the device drains, and
/// the KV splits are assigned again. So the splits, and with them every bit of a result, depend on the
/// lengths alone and not on where a run began.
constexpr uint32_t multi_step_limit(uint32_t longest) { return 256 - longest % 256; }

/// The rows of the program that the engine runs for this many sequences. The rest are padding.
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
    std::vector<float>* logits = nullptr;  // if given, each step appends the row's logits to it
  };

  /// Takes a step's tokens, one for each row, and returns whether to go on.
  using TokenCallback = std::function<bool(std::span<const int32_t>)>;

  /// Without a `rule`, it takes the one that suits the device.
  Decode(Model& model, uint32_t batch, const std::optional<SplitRule>& rule = {},
         const StepExtension& extension = {});

  /// Runs up to `steps` steps, each of which appends its inputs to the sequences. A row whose logits are not
  /// finite gets ops::kNoToken, and if `on_tokens` goes on from there, this throws DeviceError.
  void run(std::span<const Row> rows, uint32_t steps, const TokenCallback& on_tokens);

  /// Runs one step, and returns its logits.
  std::vector<float> logits(std::span<const Row> rows);

  std::string trace() { return current_->trace(); }

 private:
  /// The length of each row of the batch after `more` steps. Padding rows stay at position 0.
  std::vector<uint32_t> lengths_of(std::span<const Row> rows, uint32_t more = 0) const;
  /// These write the tables that hold for a whole multi-step run, and those of its steps [first, first +
  /// count).
  void write_rows(std::span<const Row> rows, std::span<const int32_t> tokens,
                  std::span<const int32_t> sequence_ids);
  void write_steps(std::span<const Row> rows, std::span<const int32_t> sequence_ids,
                   std::span<const uint32_t> starts, uint32_t first, uint32_t count);
  void read_results(std::span<const Row> rows, std::span<int32_t> tokens);

  uint32_t batch_, vocab_, page_rows_;
  SplitRule rule_;
  StepRunner unsplit_;
  std::optional<StepRunner> split_;  // if the context is long enough for it ever to be used
  StepRunner* current_ = &unsplit_;
};

}  // namespace headrace::llm
