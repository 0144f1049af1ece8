// How many drafts a round verifies. It depends on the requests' tokens and the cost model, and never on the
// clock. No device is involved.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

namespace headrace::llm {

/// With the token before them, they are the most new keys that attention takes.
constexpr uint32_t kMostDrafts = 15;

/// How often a request's drafts have been right. A draft's chance depends on its *streak*, which is how many
/// were right just before it.
class Acceptance {
 public:
  /// The chance of a draft with this streak before anything is measured.
  using Prior = double (*)(uint32_t streak);

  explicit Acceptance(Prior prior) : prior_(prior) {}

  void add(uint32_t streak, bool is_right);
  /// Moves all chances a little towards the prior.
  void fade();
  /// For each of `count` drafts after a streak, the chance that it and all before it are right.
  std::vector<double> chances(uint32_t streak, uint32_t count) const;

 private:
  struct Tally {
    double hits = 0, trials = 0;
  };

  static constexpr uint32_t kTallies = 6;  // one for each power of two of the streak
  static uint32_t tally_for(uint32_t streak);

  Prior prior_;
  std::array<Tally, kTallies> tallies_{};
};

/// The rows of a sequence in the rounds that the policy chooses among. Each is a program for every batch.
constexpr std::array<uint32_t, 4> kSpans{2, 4, 8, kMostDrafts + 1};

/// What the sequences that decode offer to a round.
struct Offer {
  std::vector<std::vector<double>> chances;  // of each sequence's drafts
  uint32_t most_span = kSpans.back();
  bool cancels = false;  // a round now would cancel the decode steps that are queued
};

/// The span that gives the most tokens for the time, which is 1 if decode steps do. `step_ns` gives the time
/// of a step with a span.
uint32_t choose_span(const Offer& offer, const std::function<double(uint32_t span)>& step_ns);

}  // namespace headrace::llm
