// Runs steps of any segments: it picks the program, writes its tables and collects its tokens.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/batch.h"
#include "engine/buckets.h"
#include "engine/kv_splits.h"
#include "engine/programs.h"
#include "engine/sampler.h"

namespace headrace::llm {

/// The message for a step that drew ops::kNoToken.
std::string not_finite_at(uint32_t position);

/// Segments, and the program that takes them. If all are singles, it is a decode program. In a round, a
/// segment's tokens after its first are drafts, and it may sample more rows for those of a DraftModel.
struct Step {
  StepShape shape;
  uint32_t ranks = 0;  // of its adapters together
  std::vector<Segment> segments;
};

/// Without costs or a rule, a runner takes those that suit the device.
struct RunnerOptions {
  std::optional<StepCosts> costs;
  std::optional<SplitRule> splits;
  const AdapterPool* pool = nullptr;
};

class Runner {
 public:
  /// Has a sampler draw every row of a step, after the step's own draw and in place of it.
  struct Sampling {
    Sampler* sampler = nullptr;  // which has the program for the step's sequences
    /// Called while a step runs and before its draws are asked for. It may wait for what they need.
    std::function<void(const std::function<bool()>& has_step_ended)> prepare;
    /// A segment's last row may have no draw. Its token is then not appended, and a later step takes it
    /// again.
    std::function<std::optional<Draw>(size_t segment, uint32_t position)> draw_at;
  };

  struct Listener {
    /// Takes the result of each sampled row, and returns whether its segment goes on. A row whose logits are
    /// not finite gets ops::kNoToken, and its segment ends.
    std::function<bool(size_t segment, Drawn drawn)> on_token = [](size_t, const Drawn&) { return true; };
    /// Asked after each decode step or round. If it says no, a few steps that are queued may still follow.
    std::function<bool()> goes_on = [] { return true; };
    std::optional<Sampling> sampling;
    /// Likewise, but if it says yes, no step follows. The model must not be recurrent.
    std::function<bool()> stops_at_once = [] { return false; };
    /// Takes a segment's drafts in each round, before its draws are asked for and before its results.
    std::function<void(size_t segment, std::span<const int32_t> drafts)> on_drafts = [](size_t, auto) {};
  };

  explicit Runner(Model& model, const RunnerOptions& options = {});

  Model& model() const { return model_; }
  const StepCosts& costs() const { return costs_; }
  /// The program for a step that is about to be launched.
  StepProgram& use(const StepShape& shape, uint32_t ranks) {
    return *(latest_ = &programs_.load(shape, ranks));
  }

  /// Each program is compiled when it is first needed, unless one of these three has done so.
  void load_decode(uint32_t sequences, uint32_t ranks = 0);
  /// Loads what any steps of this many sequences need, each with an adapter of up to `most_rank`. The largest
  /// mixed steps, and those that only scored prompts need, compile in the background. Smaller ones serve
  /// until then. So do decode steps for rounds, which from now on compile in the background when first
  /// wanted.
  void load_all(uint32_t sequences, uint32_t most_rank = 0);
  /// The numbers of rows that the logits of those steps have.
  std::vector<uint32_t> logit_sizes(uint32_t sequences) const;
  /// Starts to compile what this many prompts are likely to need, whose tiles have `rows` rows in all.
  void expect(uint32_t prompts, uint64_t rows);

  /// The step for as much of `all` as is best done in at most `budget` rows, and as there are pages for.
  /// It has all the singles, which come first. Throws InputError if the device has no room for its program.
  Step plan(std::span<const Segment> all, uint32_t budget = UINT32_MAX, uint32_t ranks = 0);

  /// The round with `span` rows for each of these segments, if there are pages and a program for it.
  std::optional<Step> plan_round(std::vector<Segment> segments, uint32_t span, uint32_t ranks = 0);
  /// Starts to compile a round of one sequence with this length.
  void expect_round(uint32_t span, uint32_t length) {
    programs_.start(splits_for(1, span, length).shape(1, span), 0, round_urgency_);
  }
  /// Loads the round of this many short sequences, if the device has room.
  void load_round(uint32_t sequences, uint32_t span) { try_load({.sequences = sequences, .span = span}, 0); }

  /// Appends the tokens of a step to their sequences. A decode step goes on with the tokens that it draws,
  /// for up to `steps` steps in all, and until its segments would fit a smaller program. Rounds may go on
  /// for as many tokens. They append a draft only if the row before it draws that token.
  void run(const Step& step, uint32_t steps, const Listener& listener);

  /// Runs as many steps as it takes to append all of the segments' tokens, and returns their shapes. Throws
  /// DeviceError if sampled logits are not finite.
  std::vector<StepShape> run_all(std::vector<Segment> segments);
  /// The same for one sequence, with no row sampled.
  void prefill(Sequence& sequence, std::span<const int32_t> tokens);
  /// The same, and returns the logits of the sampled rows in order.
  std::vector<float> logits(std::vector<Segment> segments);

  /// The latest step of all, or of one shape, as a trace file. It is empty unless the model traces.
  std::string trace() { return latest_ == nullptr ? "" : latest_->trace(); }
  std::string trace(const StepShape& shape) { return programs_.load(shape, 0).trace(); }

 private:
  class Decoding;
  class Rounds;

  std::vector<StepShape> decode_shapes(uint32_t batch) const;
  std::vector<StepShape> shapes_for(uint32_t sequences, uint64_t rows) const;
  Splits splits_for(uint32_t sequences, uint32_t span, uint32_t longest) const;
  bool try_load(const StepShape& shape, uint32_t ranks);
  bool has_pages_for(const Step& step) const;

  Model& model_;
  StepCosts costs_;
  SplitRule splits_;
  Programs programs_;
  std::set<StepShape>
      too_big_;  // for the device, though it may have room for as many rows with fewer sampled
  Programs::Urgency round_urgency_ = Programs::Urgency::kNeeded;
  StepProgram* latest_ = nullptr;
};

/// The results of the step that is being collected, by row of its logits.
std::vector<Drawn> read_drawn(StepProgram& program, const Runner::Listener& listener);

}  // namespace headrace::llm
