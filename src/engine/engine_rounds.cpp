// The part of the scheduler that verifies drafts.
#include <algorithm>
#include <ranges>

#include "engine/engine.h"
#include "runtime/cpu_count.h"

namespace headrace::llm {
namespace {

/// An answer that has had this many drafts accepted at once is likely to quote again within so many steps.
constexpr uint32_t kQuotedDrafts = 3, kWarySteps = 32;

}  // namespace

uint32_t Engine::Entry::most_drafts() const {
  return drafter ? std::min({request.most_drafts(), sequence.rope_room() - 1, sequence.tokens_to_mark() - 1})
                 : 0;
}

void Engine::Entry::follow_token(bool was_a_draft) {
  if (!drafter) return;
  drafter->follow(request.tokens());
  accepted = was_a_draft ? accepted + 1 : 0;
  if (accepted >= kQuotedDrafts) wary_steps = kWarySteps;
  if (!was_a_draft && wary_steps > 0) wary_steps -= 1;
}

/// Decode steps are then not queued. A drain after each costs less than to cancel them for that round.
bool Engine::expects_a_round(std::span<Entry* const> entries) const {
  return drafting_.learns_from_decode && entries.size() == 1 && entries.front()->wary_steps > 0;
}

/// The most rows that each of this many sequences can have in a round.
uint32_t Engine::most_span(uint32_t sequences) const {
  const uint32_t drafts = std::min(drafting_.fixed != 0 ? drafting_.fixed : kMostDrafts, drafting_.most);
  return std::clamp(std::min(kMostRoundRows, most_sampled_) / batch_for(sequences), 1U, drafts + 1);
}

/// Starts to price and to compile the rounds of one sequence, if the host has cores to spare. Either takes as
/// long as hundreds of a small model's steps on a GPU.
void Engine::expect_rounds(uint32_t length) {
  if (!drafting_.make || usable_cpus() <= kSpans.size()) return;
  if (drafting_.fixed != 0) return plain_->expect_round(most_span(1), length);
  step_times_.prepare(1, length);
  for (const uint32_t wanted : kSpans) {
    const uint32_t span = std::min(wanted, most_span(1));
    step_times_.prepare(span, length);
    plain_->expect_round(span, length);
  }
}

/// The rows that each of these should have in the next step, which is a round if that is more than one.
uint32_t Engine::span_for(std::span<Entry* const> entries) const {
  if (!queued_.empty() || std::ranges::any_of(running_, &Entry::is_prefilling)) return 1;
  const bool is_drained = follows_a_round_ || expects_a_round(entries);
  Offer offer{.cancels = !is_drained && drafting_.learns_from_decode && plain_->costs().can_cancel};
  uint32_t longest = 0;
  for (const Entry* entry : entries) {
    if (!entry->is_decoding()) continue;
    offer.chances.push_back(entry->drafter ? entry->drafter->chances(entry->most_drafts())
                                           : std::vector<double>());
    longest = std::max(longest, entry->sequence.length());
  }
  if (std::ranges::all_of(offer.chances, &std::vector<double>::empty)) return 1;
  const auto sequences = static_cast<uint32_t>(offer.chances.size());
  offer.most_span = most_span(sequences);
  if (drafting_.fixed != 0) return offer.most_span;
  return choose_span(offer, [&](uint32_t span) { return step_times_.ns(sequences, span, longest); });
}

std::optional<Step> Engine::plan_round(Runner& runner, std::span<Entry* const> entries, uint32_t ranks) {
  const uint32_t span = span_for(entries);
  if (span == 1) return std::nullopt;
  std::vector<Segment> segments;
  for (Entry* entry : entries) {
    Segment& segment = segments.emplace_back(entry->segment(/*is_recurrent=*/false));
    const uint32_t most = std::min(entry->most_drafts(), span - 1);
    entry->chain = {segment.tokens.front()};
    segment.sampled = 1 + (entry->drafter ? entry->drafter->draft(most, entry->chain) : 0);
    segment.tokens = entry->chain;
  }
  return runner.plan_round(std::move(segments), span, ranks);
}

void Engine::run_rounds(Step step, std::span<Entry* const> entries) {
  Runner::Listener listener = listener_for(step, entries);
  listener.on_drafts = [&](size_t segment, std::span<const int32_t> drafts) {
    Entry& entry = *entries[segment];
    entry.drafts.assign(drafts.begin(), drafts.end());
    if (entry.drafter) entry.drafter->expect(drafts);
    if (entry.is_active()) report(entry, entry.request.expect(drafts));
  };
  listener.goes_on = [&] {
    return !callbacks_.should_yield() && is_still_right(entries) && span_for(entries) == step.shape.span;
  };
  latest_->run(step, decode_steps(), listener);
  for (Entry* entry : entries) {
    entry->drafts.clear();
    entry->sequence.unreserve();
  }
  tidy();
}

}  // namespace headrace::llm
