// Prefill: how a prompt is cut into chunks, and the steps that put them into the KV cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compiler/costs.h"
#include "engine/model.h"
#include "engine/step_runner.h"
#include "isa/layout.h"
#include "ops/attention/op.h"

namespace headrace::llm {

/// The rows that a chunk can have. Each size is a program.
constexpr std::array<uint32_t, 6> kChunkRows{ops::kAttentionMaxFresh, 128, 256, 512, 1024, 2048};

struct ChunkRule {
  double free_rows = 0;    // the rows whose arithmetic takes as long as a step needs to read the weights
  uint32_t most_rows = 0;  // a larger chunk gains nothing
};

ChunkRule chunk_rule(const Costs& costs, const Machine& machine);

/// The quickest chunks for `tokens`, from the largest down. The last is filled up with padding. Unless that
/// chunk has the smallest size, its padding takes KV positions too, so all rows together must fit `room`.
std::vector<uint32_t> chunks_for(const ChunkRule& rule, uint32_t tokens, uint32_t room);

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
