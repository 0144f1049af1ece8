#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "engine/chunks.h"
#include "engine/model.h"
#include "engine/step_runner.h"

namespace headrace::llm {

/// Puts known tokens into the cache, one chunk in each step. Each size of chunk is compiled when it is first
/// needed.
class Prefill {
 public:
  /// Without a `rule`, it takes the one that suits the device.
  explicit Prefill(Model& model, const std::optional<ChunkRule>& rule = {}, bool traced = false,
                   StepExtension extension = {});

  /// The most tokens that one step takes.
  uint32_t most_rows() const { return std::max(rule_.most_rows, kChunkRows.front()); }
  /// The most tokens of a step while other sequences wait for their next token.
  uint32_t shared_rows() const;

  /// Loads every size now, so that no run waits for the compiler.
  void load_all();

  /// Appends `tokens` to the sequence. If it throws, the tokens of the steps that completed have been
  /// appended.
  void run(Sequence& sequence, std::span<const int32_t> tokens);

  /// The sizes of the latest run's steps.
  const std::vector<uint32_t>& chunks() const { return chunks_; }

  std::string trace() { return runners_.at(chunks_.front()).trace(); }

 private:
  /// If the device has no room for the program, returns false, and from then on smaller chunks are used.
  bool load(uint32_t rows);
  /// Sets chunks_, and loads their programs.
  void plan(const Sequence& sequence, uint32_t tokens);
  void run_chunks(Sequence& sequence, std::span<const int32_t> tokens, uint32_t rows);

  Model& model_;
  StepExtension extension_;
  ChunkRule rule_;
  bool traced_;
  std::map<uint32_t, StepRunner> runners_;  // by rows
  std::vector<uint32_t> chunks_;
};

}  // namespace headrace::llm
