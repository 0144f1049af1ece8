// The part of the scheduler that moves requests from the queue into the batch.
#include <algorithm>
#include <ranges>

#include "engine/engine.h"

namespace headrace::llm {
namespace {

/// A chat's next turn may write the last few tokens of this turn's prompt differently, such as `<think>`.
constexpr uint32_t kRewrittenTokens = 8;

}  // namespace

/// Makes room for all the requests that could share a batch, at their greatest lengths. While a GPU works,
/// the host is free to compile what they will need next.
void Engine::prepare_for_queue() {
  std::vector<uint32_t> lengths;
  uint64_t rows = 0;
  uint32_t prompts = 0;
  for (const Entry& entry : waiting_ | std::views::take(most_rows_)) {
    lengths.push_back(entry.request.tokens().size() + entry.request.tokens_left());
    if (entry.request.adapter()) continue;
    rows += round_up<uint64_t>(entry.request.tokens().size(), kPanelRows);
    prompts += 1;
  }
  if (const Capacity capacity = model_.capacity_for(lengths); capacity != model_.capacity()) {
    latest_ = nullptr;
    adapted_.clear();
    plain_.emplace(model_);
    model_.resize_cache(capacity);
  }
  if (!model_.is_on_gpu()) return;
  if (prompts > 1) plain_->expect(prompts, rows);
  if (prompts == 1 && waiting_.size() == 1) expect_rounds(waiting_.front().request.tokens().size());
}

Backlog Engine::backlog() const {
  const auto first = std::ranges::find_if(running_, &Entry::is_prefilling);
  const size_t admissible = std::min(waiting_.size(), most_rows_ - running_.size());
  return {
      .decoding = static_cast<uint32_t>(std::ranges::count_if(running_, &Entry::is_decoding)),
      .prompts = static_cast<uint32_t>(std::ranges::count_if(running_, &Entry::is_prefilling) + admissible),
      .positions = first != running_.end() ? first->sequence.queued_length() : 0};
}

/// About the rows that one step would need for all prompts of the batch.
uint32_t Engine::prompt_rows() const {
  uint32_t rows = 0;
  const Sequence* before = nullptr;
  for (const Entry& entry : running_) {
    if (!entry.is_prefilling()) continue;
    if (before != nullptr) rows = next_chunk_row(rows, *before, entry.sequence);
    rows += std::min<size_t>(entry.remaining().size(),
                             entry.request.is_scoring() ? most_sampled_ : kMixedRows.back());
    before = &entry.sequence;
  }
  return before != nullptr ? next_chunk_row(rows, *before, *before) : 0;
}

/// Admits requests until their prompts fill a step. The others may yet find more in the prefix cache.
void Engine::admit_for(uint32_t budget) {
  size_t held_back = 0;  // each of these keeps a place in the batch
  for (auto next = waiting_.begin();
       next != waiting_.end() && prompt_rows() < budget && running_.size() + held_back < most_rows_;) {
    const auto entry = next++;
    if (follows_a_prompt(*entry)) {
      held_back += 1;
      continue;
    }
    if (!admit(entry)) return;
    if (entry->request.adapter()) try_for(*entry, [&] { adapted_.load(running_adapters()); });
  }
}

/// Whether a prompt in the batch has yet to compute a page of this one, all of it, or its scores.
bool Engine::follows_a_prompt(const Entry& entry) {
  const std::span<const int32_t> own = entry.reusable();
  for (Entry& other : running_) {
    if (!other.is_active() || other.sequence.adapter() != entry.sequence.adapter()) continue;
    if (entry.request.awaits_scores_of(other.request)) return true;
    const size_t computed = other.sequence.length();
    if (computed + 1 >= other.request.inputs().size()) continue;
    const size_t shared = std::ranges::mismatch(own, other.request.tokens()).in1 - own.begin();
    if (shared >= computed + model_.pages().page_rows() || (shared == own.size() && shared > computed)) {
      mark(other, shared);
      return true;
    }
  }
  return false;
}

/// A recurrent model ends a chunk at each mark. Among other prompts that wastes no rows at the end of a tile.
void Engine::mark(Entry& entry, uint32_t position) const {
  const bool is_alone = waiting_.empty() && std::ranges::count_if(running_, &Entry::is_prefilling) <= 1;
  const bool is_aligned = model_.pages().has(kRecurrent) && !is_alone && position >= kPanelRows;
  entry.sequence.mark(is_aligned ? position / kPanelRows * kPanelRows : position);
}

/// Moves a request from the queue into the batch, if there is room for it.
bool Engine::admit(std::list<Entry>::iterator entry) {
  RequestState& request = entry->request;
  if (const std::shared_ptr<const Adapter>& adapter = request.adapter()) {
    Adapters needed = running_adapters();
    needed.emplace(adapter->id, adapter);
    if (total_rank(needed) > kMaxRanks || (!queued_.empty() && !adapted_.has_room_for(needed))) return false;
  }
  // The running requests keep a page each and room for their next chunks, so this one is not pre-empted at
  // once.
  ByKind<size_t> margin{running_.size(), running_.size()};
  for (const Entry& other : running_) {
    if (!other.is_prefilling()) continue;
    const size_t chunk = std::min<size_t>(other.remaining().size(), kPastWindow);
    other.sequence.add_missing(other.sequence.queued_length() + chunk, margin);
  }
  Sequence& sequence = entry->sequence;
  entry->allow_for_missed_draws();
  sequence.choose_rope(std::max(request.prompt().size(), request.inputs().size()));
  const std::optional<uint32_t> known = sequence.reuse_prefix(
      entry->reusable(), request.tokens().size(), margin, std::bind_front(&Model::copy_page, &model_));
  if (!known) return false;

  request.admit(sequence.length());
  entry->turn = ++turns_;
  if (entry->prefix_cache != PrefixCache::kBypassed)
    entry->prefix_cache = sequence.length() > 0 ? PrefixCache::kHit : PrefixCache::kMissed;
  running_.splice(running_.end(), waiting_, entry);
  // Where one prompt has parted from the cached ones, others are likely to.
  const uint32_t stable =
      request.prompt().size() - std::min<size_t>(request.prompt().size(), kRewrittenTokens);
  mark(*entry, std::min(*known, stable));
  mark(*entry, stable);
  return true;
}

}  // namespace headrace::llm
