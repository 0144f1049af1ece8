// Where a request's drafts come from. The scheduler knows drafters only by this interface.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/speculation.h"
#include "headrace/llm.h"

namespace headrace::llm {

struct Config;

/// Each request has one of its own. What it drafts changes the speed, and never the distribution.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// For each of the next round's first `most` drafts, the chance that it and all before it are accepted.
  virtual std::vector<double> chances(uint32_t most) const = 0;
  /// Returns how many drafts it gives that round, and appends to `chain` those that the host has to supply.
  virtual uint32_t draft(uint32_t most, std::vector<int32_t>& chain) const = 0;
  /// Call it with the drafts that each round verifies, before its tokens.
  virtual void expect(std::span<const int32_t> drafts) = 0;
  /// Call it after each token that the request draws, with all of its tokens.
  virtual void follow(std::span<const int32_t> tokens) = 0;
};

/// It proposes drafts after every token, and holds the next token against the first of them. So decode steps
/// measure its acceptance too.
class HostDrafter : public Drafter {
 public:
  HostDrafter();

  /// Up to `most` tokens of the vocabulary that may follow `tokens`, which begin with those of the last call.
  virtual std::vector<int32_t> propose(std::span<const int32_t> tokens, uint32_t most) = 0;

  std::vector<double> chances(uint32_t most) const final;
  uint32_t draft(uint32_t most, std::vector<int32_t>& chain) const final;
  void expect(std::span<const int32_t> /*drafts*/) final {}
  void follow(std::span<const int32_t> tokens) final;

 private:
  Acceptance acceptance_;
  std::vector<int32_t> drafts_;
  uint32_t streak_ = 0;
};

/// Finds the longest earlier match of the last tokens, or the latest of several, and proposes what followed.
class Lookup final : public HostDrafter {
 public:
  std::vector<int32_t> propose(std::span<const int32_t> tokens, uint32_t most) override;

 private:
  /// Chains of the positions that follow pairs of tokens with the same hash, from the latest back to 0.
  std::vector<uint32_t> latest_, earlier_;
};

/// Stands for a DraftModel, which drafts in the round's own program. Only rounds measure its acceptance, and
/// a streak ends with its round.
class DeviceDrafter final : public Drafter {
 public:
  DeviceDrafter();

  std::vector<double> chances(uint32_t most) const override { return acceptance_.chances(0, most); }
  uint32_t draft(uint32_t most, std::vector<int32_t>& /*chain*/) const override { return most; }
  void expect(std::span<const int32_t> drafts) override;
  void follow(std::span<const int32_t> tokens) override;

 private:
  Acceptance acceptance_;
  std::vector<int32_t> drafts_;  // of the latest round, until one of them is rejected
  uint32_t streak_ = 0;
};

/// What holds for the drafters of all requests.
struct Drafting {
  std::function<std::unique_ptr<Drafter>()> make;  // empty: nothing drafts
  uint32_t fixed = 0;                              // drafts in a round; 0: as many as pay
  uint32_t most = kMostDrafts;
  bool learns_from_decode = true;  // so that a run of decode steps may have to end for a round
};

/// Throws InputError if LLMOptions::draft_tokens is invalid.
void require_drafting(const LLMOptions& options);

/// For a model that has been loaded with these options.
Drafting drafting_of(const LLMOptions& options, const Config& config);

}  // namespace headrace::llm
