#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "engine/chunks.h"
#include "engine/model.h"
#include "engine/pipeline.h"

namespace headrace::llm {

/// Names the steps of a model that have this many rows, among the results of tuning.
std::string prefill_shape(const Config& config, uint32_t rows);

/// Puts known tokens into the cache, a chunk at a step. Each size of chunk is compiled when it is first
/// needed.
class Prefill {
 public:
  /// Without a `rule`, it takes the one that suits the device.
  explicit Prefill(Model& model, const std::optional<ChunkRule>& rule = {}, bool traced = false,
                   const Bank* bank = nullptr);

  /// The most tokens that one step takes.
  uint32_t most_rows() const { return std::max(rule_.most_rows, kChunkRows.front()); }
  /// Likewise, while other sequences wait for their next token.
  uint32_t fair_rows() const;

  /// Loads every size now, so that no run waits for the compiler.
  void load_all();

  /// Appends `tokens` to the sequence. If it throws, those of the steps that closed have been appended.
  void run(Sequence& sequence, std::span<const int32_t> tokens);

  /// The sizes of the latest run's steps.
  const std::vector<uint32_t>& chunks() const { return chunks_; }

  std::string trace() { return pipelines_.at(chunks_.front()).trace(); }

 private:
  /// If the device has no room for the program, returns false, and from then on smaller ones must do.
  bool load(uint32_t rows);
  /// Sets chunks_, and loads their programs.
  void plan(const Sequence& sequence, uint32_t tokens);
  void run_chunks(Sequence& sequence, std::span<const int32_t> tokens, uint32_t rows);

  Model& model_;
  const Bank* bank_;
  ChunkRule rule_;
  bool traced_;
  std::map<uint32_t, Pipeline> pipelines_;  // by rows
  std::vector<uint32_t> chunks_;
};

}  // namespace headrace::llm
