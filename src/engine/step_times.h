// What the compiler's cost model predicts for decode steps and rounds.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <map>
#include <vector>

#include "compiler/costs.h"
#include "engine/kv_splits.h"

namespace headrace::llm {

/// A step is priced when it is first asked for. One thread at a time may use this.
class StepTimes {
 public:
  /// It refers to the config and the costs.
  StepTimes(const Config& config, const Machine& machine, const Costs& costs);
  StepTimes(const StepTimes&) = delete;
  StepTimes& operator=(const StepTimes&) = delete;
  ~StepTimes() { is_closing_ = true; }

  /// Starts the slow part of pricing on other threads, so that ns() seldom waits.
  void prepare() const;
  /// Likewise for a step of one sequence with this length.
  void prepare(uint32_t span, uint32_t length) const;

  /// For this many sequences with `span` rows each, of which the longest has this length. A round includes
  /// its commit, and its DraftModel's work, or else the time for which the device waits for the host's
  /// drafts. It is infinite for a step that does not fit the device, or that is too large for the cost model
  /// to judge.
  double ns(uint32_t sequences, uint32_t span, uint32_t longest) const;

 private:
  /// A step's time is nearly linear in the positions that a core attends to.
  struct Line {
    double ns = 0, ns_per_position = 0;
    double ns_per_draft_position = 0;  // the share of a drafter that attends without the KV splits
  };

  Splits splits_of(uint32_t batch, uint32_t span, uint32_t longest) const;
  const std::shared_future<Line>& line_for(const StepShape& shape, std::launch when) const;
  Line line_of(const StepShape& shape) const;
  const std::shared_future<double>& gain_of_refining(uint32_t rows) const;
  double predicted(const StepShape& shape, uint32_t positions, bool refines) const;

  const Config& config_;
  Machine machine_;
  const Costs& costs_;
  std::vector<KvGroup> groups_;
  SplitRule rule_;
  std::atomic<bool> is_closing_ = false;
  // These are last, since their threads read the others.
  mutable std::map<uint32_t, std::shared_future<double>> gains_;
  mutable std::map<StepShape, std::shared_future<Line>> lines_;
};

}  // namespace headrace::llm
