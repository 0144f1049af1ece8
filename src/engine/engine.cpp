#include "engine/engine.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace headrace::llm {

Engine::Engine(Model& model, Callbacks callbacks, uint32_t most_rows)
    : model_(model), callbacks_(std::move(callbacks)), most_rows_(most_rows), plain_(std::in_place, model) {
  require_batch(most_rows);
}

/// The pool gets room for any one adapter. A larger pool would slow large steps even if it never filled.
void Engine::load_all(const Adapters& expected) {
  plain_->load_all(most_rows_);
  if (expected.empty()) return;
  PoolShape shape;
  uint32_t most_rank = 0;
  for (const auto& adapter : expected) {
    shape = AdapterPool::shape_for({adapter}, shape);
    most_rank = std::max(most_rank, total_rank({adapter}));
  }
  try {
    reshape_pool(shape);
    adapted_->load_all(most_rows_, most_rank);
  } catch (const InputError&) {
    drop_pool();  // there may yet be room for what a request needs
  }
}

void Engine::submit(RequestState request) {
  if (request.tokens_left() == 0)
    return callbacks_.on_event({.id = request.id(), .finish = FinishReason::kLength});
  waiting_.emplace_back(std::move(request), model_.pages());
}

Engine::Entry* Engine::find(RequestId id) {
  for (std::list<Entry>* entries : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*entries, id, [](const Entry& entry) { return entry.request.id(); });
    if (found != entries->end()) return &*found;
  }
  return nullptr;
}

void Engine::cancel(RequestId id) {
  if (Entry* const entry = find(id)) entry->status = Status::kEnded;
  remove_ended();
}

void Engine::allow(RequestId id, TokenMask mask) {
  if (Entry* const entry = find(id)) report(*entry, entry->request.allow(std::move(mask)));
  remove_ended();
}

bool Engine::advance() {
  if (running_.empty()) grow_cache();
  // After a prefill there may be more to prefill, so the iteration has only one decode step.
  const bool has_prefilled = prefill();
  return decode(has_prefilled ? 1 : UINT32_MAX) || has_prefilled;
}

void Engine::preempt_all() {
  remove_ended();
  while (!running_.empty()) preempt(std::prev(running_.end()));
}

std::vector<RequestId> Engine::drop_all(bool trust_cache) {
  running_.splice(running_.end(), waiting_);
  std::vector<RequestId> ids;
  for (Entry& entry : running_) {
    ids.push_back(entry.request.id());
    entry.status = Status::kEnded;
  }
  remove_ended();
  if (!trust_cache) model_.pages().clear_prefix_cache();
  return ids;
}

/// Makes room for all the requests that could share a batch, at their greatest lengths.
void Engine::grow_cache() {
  uint64_t needed = 0;
  for (const Entry& entry : waiting_ | std::views::take(most_rows_))
    needed += entry.sequence.missing_pages(entry.request.tokens().size() + entry.request.tokens_left());
  const uint32_t pages = model_.pages_for(needed);
  if (pages == model_.capacity().pages) return;
  drop_pool();
  plain_.emplace(model_);
  model_.resize_cache(pages);
}

/// Moves the head of the queue into the batch, if there is room for it.
bool Engine::admit() {
  if (waiting_.empty() || running_.size() == most_rows_) return false;
  Entry& entry = waiting_.front();
  const std::shared_ptr<const Adapter>& adapter = entry.request.adapter();
  Adapters needed = running_adapters();
  if (adapter) needed.emplace(adapter->id, adapter);
  if (total_rank(needed) > kMaxRanks) return false;

  // A page is left for each running request, so that this one is not pre-empted at once.
  const bool bypasses = entry.prefix_cache == PrefixCache::kBypassed;
  if (!entry.sequence.reuse_prefix(bypasses ? std::span<const int32_t>() : entry.to_prefill(),
                                   entry.request.tokens().size(), running_.size(),
                                   std::bind_front(&Model::copy_page, &model_))) {
    return false;
  }
  entry.request.admit(entry.sequence.length());
  if (!bypasses) entry.prefix_cache = entry.sequence.length() > 0 ? PrefixCache::kHit : PrefixCache::kMissed;
  running_.splice(running_.end(), waiting_, waiting_.begin());
  if (adapter) try_for(entry, [&] { load_adapters(needed); });
  return true;
}

Adapters Engine::running_adapters() const {
  Adapters adapters;
  for (const Entry& entry : running_) {
    if (entry.request.adapter()) adapters.emplace(entry.sequence.adapter(), entry.request.adapter());
  }
  return adapters;
}

/// Adapter pools and their programs are made on demand. If the device has no room for one, only the request
/// that needs it fails. This then returns false, and `entry` no longer exists.
bool Engine::try_for(Entry& entry, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const InputError& error) {
    if (!entry.request.adapter()) throw;
    report(entry, Event{.id = entry.request.id(), .error = error.what()});
    remove_ended();
    // The pool may have grown for the failed request, or have been dropped to make room.
    drop_pool();
    if (const Adapters others = running_adapters(); !others.empty()) load_adapters(others);
    return false;
  }
}

void Engine::drop_pool() {
  latest_ = nullptr;
  adapted_.reset();
  pool_.reset();
}

void Engine::reshape_pool(const PoolShape& shape) {
  if (pool_ && shape == pool_->shape()) return;
  drop_pool();
  pool_.emplace(model_, shape);
  adapted_.emplace(model_, *pool_);
}

void Engine::load_adapters(const Adapters& needed) {
  reshape_pool(AdapterPool::shape_for(needed, pool_ ? pool_->shape() : PoolShape{}));
  pool_->load(needed);
}

/// Prefills one prompt at a time, so that the next finds their common prefix in the cache. While other
/// requests wait for a token, an iteration has about one prefill step.
bool Engine::prefill() {
  const Prefill& limits = plain_->prefill();
  const bool is_alone = std::ranges::all_of(running_, &Entry::is_prefilling);
  const uint32_t budget = is_alone ? limits.most_rows() : limits.shared_rows();
  uint32_t spent = 0;
  while (spent < budget) {
    if (running_.empty() || !running_.back().is_prefilling()) {
      if (admit()) continue;
      break;
    }
    Entry& entry = running_.back();
    std::span<const int32_t> remaining = entry.to_prefill().subspan(entry.sequence.length());
    if (spent > 0 && remaining.size() > budget - spent) break;

    Prefill& steps = (entry.request.adapter() ? *adapted_ : *plain_).prefill();
    remaining = remaining.first(std::min<size_t>(remaining.size(), budget));
    if (!try_for(entry, [&] { steps.run(entry.sequence, remaining); })) continue;
    entry.sequence.reserve(
        entry.request.tokens().size());  // run() frees the pages past the prompt if it pads
    entry.sequence.cache_full_pages();
    // However short it is, a step reads all the weights.
    for (const uint32_t rows : steps.chunks()) spent += std::max(rows, limits.shared_rows() / 4);
    if (callbacks_.should_yield()) break;
  }
  return spent > 0;
}

bool Engine::decode(uint32_t most_steps) {
  std::vector<Entry*> entries;
  std::vector<Decode::Row> rows;
  uint32_t steps = most_steps, longest = 0;
  for (Entry& entry : running_) {
    if (!entry.is_decoding()) continue;
    RequestState& request = entry.request;
    entries.push_back(&entry);
    rows.push_back({&entry.sequence, request.tokens().back(), request.sampling(), request.logits_wanted()});
    steps = std::min(steps, request.draws_on_host() ? 1 : request.tokens_left());
    longest = std::max(longest, entry.sequence.length());
  }
  if (rows.empty()) return false;

  const auto has_pages = [&] {
    size_t missing = 0;
    for (const Decode::Row& row : rows)
      missing += row.sequence->missing_pages(row.sequence->length() + steps);
    return missing <= model_.pages().free_pages();
  };
  steps = std::min(steps, multi_step_limit(longest));
  while (steps > 1 && !has_pages()) steps /= 2;
  if (!has_pages()) {
    preempt(std::prev(running_.end()));
    decode(1);
    return true;
  }

  // If the device has no room for the program, the youngest request with an adapter is the one to fail.
  const auto youngest_first = std::views::reverse(entries);
  const auto with_adapter =
      std::ranges::find_if(youngest_first, [](Entry* entry) { return entry->sequence.adapter() != 0; });
  Entry& user = with_adapter != youngest_first.end() ? **with_adapter : *entries.back();
  Programs& programs = user.request.adapter() ? *adapted_ : *plain_;
  if (!try_for(user, [&] { latest_ = &programs.decode(rows.size(), total_rank(running_adapters())); }))
    return true;
  latest_->run(rows, steps, [&](std::span<const int32_t> tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) take(*entries[i], tokens[i]);
    return std::ranges::all_of(entries, &Entry::is_decoding) && !callbacks_.should_yield();
  });
  for (const Decode::Row& row : rows) {
    row.sequence->unreserve();
    row.sequence->cache_full_pages();
  }
  for (auto entry = running_.begin(); entry != running_.end();) {
    if (const auto own = entry++; own->status == Status::kMustRecompute) preempt(own);
  }
  remove_ended();
  return true;
}

void Engine::take(Entry& entry, int32_t drawn) {
  if (drawn == ops::kNoToken) {
    // One NaN in a prefill chunk also spoils the rows before it, which may be in the prefix cache by now.
    entry.sequence.truncate(0);
    model_.pages().clear_prefix_cache();
    if (entry.prefix_cache == PrefixCache::kHit) {
      entry.prefix_cache = PrefixCache::kBypassed;
      entry.status = Status::kMustRecompute;
      return;
    }
  }
  report(entry, entry.request.take(drawn));
}

void Engine::preempt(std::list<Entry>::iterator entry) {
  entry->sequence.release();
  entry->request.rewind();
  entry->status = Status::kActive;
  waiting_.splice(waiting_.begin(), running_, entry);
  preemptions_ += 1;
}

void Engine::report(Entry& entry, std::optional<Event> event) {
  if (!event) return;
  if (event->is_last()) entry.status = Status::kEnded;
  callbacks_.on_event(std::move(*event));
}

void Engine::remove_ended() {
  for (std::list<Entry>* entries : {&running_, &waiting_}) {
    for (Entry& entry : *entries) {
      if (entry.status == Status::kEnded) entry.sequence.release();
    }
    std::erase_if(*entries, [](const Entry& entry) { return entry.status == Status::kEnded; });
  }
}

}  // namespace headrace::llm
