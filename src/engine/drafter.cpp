#include "engine/drafter.h"

#include <algorithm>
#include <utility>

#include "isa/require.h"
#include "isa/scalar.h"
#include "models/drafters/draft_model.h"

namespace headrace::llm {
namespace {

constexpr uint32_t kShortestMatch = 2;

/// These bound the work for a token: the chains, the places that are tried, and the tokens compared at each.
constexpr uint32_t kChains = 8192, kMostCandidates = 64, kLongestMatch = 32;

uint32_t chain_of(std::span<const int32_t> tokens, size_t end) {
  return mix(static_cast<uint64_t>(tokens[end - 2]) << 32 | static_cast<uint32_t>(tokens[end - 1])) % kChains;
}

/// How many of the tokens before `end` are also the last of all.
uint32_t match_length(std::span<const int32_t> tokens, uint32_t end) {
  const uint32_t most = std::min(end, kLongestMatch);
  uint32_t length = 0;
  while (length < most && tokens[end - 1 - length] == tokens[tokens.size() - 1 - length]) length += 1;
  return length;
}

}  // namespace

HostDrafter::HostDrafter() : acceptance_([](uint32_t streak) { return (streak + 1.0) / (streak + 4.0); }) {}

std::vector<double> HostDrafter::chances(uint32_t most) const {
  return acceptance_.chances(streak_, std::min<size_t>(most, drafts_.size()));
}

uint32_t HostDrafter::draft(uint32_t most, std::vector<int32_t>& chain) const {
  const uint32_t count = std::min<size_t>(most, drafts_.size());
  chain.insert(chain.end(), drafts_.begin(), drafts_.begin() + count);
  return count;
}

void HostDrafter::follow(std::span<const int32_t> tokens) {
  const bool is_right = !drafts_.empty() && drafts_.front() == tokens.back();
  if (!drafts_.empty()) acceptance_.add(streak_, is_right);
  streak_ = is_right ? streak_ + 1 : 0;
  drafts_ = propose(tokens, kMostDrafts);
}

std::vector<int32_t> Lookup::propose(std::span<const int32_t> tokens, uint32_t most) {
  if (tokens.size() <= kShortestMatch) return {};
  if (latest_.empty()) {
    latest_.resize(kChains);
    earlier_.resize(kShortestMatch);
  }
  for (auto end = static_cast<uint32_t>(earlier_.size()); end < tokens.size(); ++end)
    earlier_.push_back(std::exchange(latest_[chain_of(tokens, end)], end));

  uint32_t source = 0, longest = kShortestMatch - 1;
  for (uint32_t end = latest_[chain_of(tokens, tokens.size())], tried = 0;
       end != 0 && tried < kMostCandidates && longest < kLongestMatch; end = earlier_[end], ++tried) {
    if (const uint32_t length = match_length(tokens, end); length > longest) {
      longest = length;
      source = end;
    }
  }
  // A continuation that reaches the end of the tokens goes on with itself.
  const std::span<const int32_t> period = tokens.subspan(source);
  std::vector<int32_t> drafts(source != 0 ? most : 0);
  for (size_t i = 0; i < drafts.size(); ++i) drafts[i] = period[i % period.size()];
  return drafts;
}

DeviceDrafter::DeviceDrafter() : acceptance_([](uint32_t /*streak*/) { return 0.7; }) {}

void DeviceDrafter::expect(std::span<const int32_t> drafts) {
  drafts_.assign(drafts.begin(), drafts.end());
  streak_ = 0;
}

/// Each token without a draft fades the acceptance, so that a drafter which did badly is tried again.
void DeviceDrafter::follow(std::span<const int32_t> tokens) {
  if (streak_ >= drafts_.size()) return acceptance_.fade();
  const bool is_right = drafts_[streak_] == tokens.back();
  acceptance_.add(streak_++, is_right);
  if (!is_right) drafts_.clear();
}

void require_drafting(const LLMOptions& options) {
  require(options.draft_tokens <= kMostDrafts, "draft_tokens is {}, but it must be from 1 to {}",
          options.draft_tokens, kMostDrafts);
  require(options.draft != "none" || options.draft_tokens == 0, "draft_tokens is {}, but draft is none",
          options.draft_tokens);
}

Drafting drafting_of(const LLMOptions& options, const Config& config) {
  if (config.drafter) {
    return {.make = [] { return std::make_unique<DeviceDrafter>(); },
            .fixed = options.draft_tokens,
            .most = config.drafter->most_drafts,
            .learns_from_decode = false};
  }
  // Random weights repeat themselves, which would flatter lookup.
  const bool is_unasked = options.draft == "auto" && options.random_weights && options.draft_tokens == 0;
  if (options.draft == "none" || is_unasked) return {};
  return {[] { return std::make_unique<Lookup>(); }, options.draft_tokens};
}

}  // namespace headrace::llm
