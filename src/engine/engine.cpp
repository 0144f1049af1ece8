#include "engine/engine.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace headrace::llm {
namespace {

/// How often a wait for masks looks at the step, and how long it outlasts a step in which no row can draw.
constexpr std::chrono::microseconds kMaskPollInterval{50}, kMaskPatience{20'000};

}  // namespace

Segment Engine::Entry::segment() {
  return {.sequence = &sequence,
          .tokens = remaining(),
          .sampled = static_cast<uint32_t>(request.inputs().size()) - request.next_position(),
          .settings = request.sampling(),
          .logits = request.wants_logits() ? &logits : nullptr,
          .most_steps = request.draws_left()};
}

Engine::Engine(Model& model, Callbacks callbacks, uint32_t most_rows)
    : model_(model),
      callbacks_(std::move(callbacks)),
      most_rows_(most_rows),
      plain_(std::in_place, model),
      adapted_(model),
      sampler_(model) {
  require_batch(most_rows);
}

void Engine::load_all(const Adapters& expected) {
  plain_->load_all(most_rows_);
  sampler_.load(plain_->logit_sizes(most_rows_));
  if (expected.empty()) return;
  try {
    adapted_.load_all(expected, most_rows_);
  } catch (const InputError&) {
    adapted_.clear();  // there may yet be room for what a request needs
  }
}

void Engine::submit(RequestState request) {
  if (std::optional<Event> event = request.end_if_complete()) return callbacks_.on_event(std::move(*event));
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

bool Engine::advance() {
  take_masks();
  remove_ended();
  if (running_.empty()) prepare_for_queue();
  const uint32_t budget = row_budget(plain_->costs(), backlog());
  admit_for(budget);
  while (!has_pages_for(1)) preempt(std::prev(running_.end()));
  const std::vector<Entry*> entries = entries_to_run();
  if (entries.empty()) return false;

  std::vector<Segment> wanted;
  std::ranges::transform(entries, std::back_inserter(wanted), &Entry::segment);
  // If the device has no room for the program, the youngest request with an adapter is the one to fail.
  const auto youngest_first = std::views::reverse(running_);
  const auto with_adapter = std::ranges::find_if(youngest_first, [](const Entry& entry) {
    return entry.request.adapter() && (entry.is_decoding() || entry.is_prefilling());
  });
  Entry& user = with_adapter != youngest_first.end() ? *with_adapter : *entries.back();
  Step step;
  const auto plan = [&] {
    const Adapters adapters = running_adapters();
    Runner& runner = user.request.adapter() ? adapted_.load(adapters) : *plain_;
    step = runner.plan(wanted, budget, total_rank(adapters));
    latest_ = &runner;
  };
  if (try_for(user, plan)) run(std::move(step), entries);
  return true;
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

/// Makes room for all the requests that could share a batch, at their greatest lengths. While a GPU works,
/// the host is free to compile what they will need next.
void Engine::prepare_for_queue() {
  uint64_t needed = 0, rows = 0;
  uint32_t prompts = 0;
  for (const Entry& entry : waiting_ | std::views::take(most_rows_)) {
    needed += entry.sequence.missing_pages(entry.request.tokens().size() + entry.request.tokens_left());
    if (entry.request.adapter()) continue;
    rows += round_up<uint64_t>(entry.request.tokens().size(), kPanelRows);
    prompts += 1;
  }
  if (const uint32_t pages = model_.pages_for(needed); pages != model_.capacity().pages) {
    latest_ = nullptr;
    adapted_.clear();
    plain_.emplace(model_);
    model_.resize_cache(pages);
  }
  if (prompts > 1 && model_.is_on_gpu()) plain_->expect(prompts, rows);
}

Backlog Engine::backlog() const {
  const auto first = std::ranges::find_if(running_, &Entry::is_prefilling);
  const size_t admissible = std::min(waiting_.size(), most_rows_ - running_.size());
  return {
      .decoding = static_cast<uint32_t>(std::ranges::count_if(running_, &Entry::is_decoding)),
      .prompts = static_cast<uint32_t>(std::ranges::count_if(running_, &Entry::is_prefilling) + admissible),
      .positions = first != running_.end() ? first->sequence.length() : 0};
}

/// Admits requests until their prompts fill a step. The others may yet find more in the prefix cache.
void Engine::admit_for(uint32_t budget) {
  const auto prompt_rows = [](const Entry& entry) {
    return entry.is_prefilling() ? round_up<uint64_t>(entry.remaining().size(), kPanelRows) : 0;
  };
  uint64_t rows = 0;
  for (const Entry& entry : running_) rows += prompt_rows(entry);
  size_t held_back = 0;  // each of these keeps a place in the batch
  for (auto next = waiting_.begin();
       next != waiting_.end() && rows < budget && running_.size() + held_back < most_rows_;) {
    const auto entry = next++;
    if (follows_a_prompt(*entry)) {
      held_back += 1;
      continue;
    }
    if (!admit(entry)) return;
    if (!entry->request.adapter() || try_for(*entry, [&] { adapted_.load(running_adapters()); }))
      rows += prompt_rows(*entry);
  }
}

/// Whether a prompt in the batch has yet to compute a page of this one, or all of it.
bool Engine::follows_a_prompt(const Entry& entry) const {
  const std::span<const int32_t> own = entry.reusable();
  return std::ranges::any_of(running_, [&](const Entry& other) {
    if (!other.is_prefilling() || other.sequence.adapter() != entry.sequence.adapter()) return false;
    const size_t shared = std::ranges::mismatch(own, other.request.tokens()).in1 - own.begin();
    const size_t computed = other.sequence.length();
    return shared >= computed + model_.pages().page_rows() || (shared == own.size() && shared > computed);
  });
}

/// Moves a request from the queue into the batch, if there is room for it.
bool Engine::admit(std::list<Entry>::iterator entry) {
  if (const std::shared_ptr<const Adapter>& adapter = entry->request.adapter()) {
    Adapters needed = running_adapters();
    needed.emplace(adapter->id, adapter);
    if (total_rank(needed) > kMaxRanks) return false;
  }
  // A page is left for each running request, so that this one is not pre-empted at once.
  Sequence& sequence = entry->sequence;
  const Sequence::CopyRows copy = std::bind_front(&Model::copy_page, &model_);
  if (!sequence.reuse_prefix(entry->reusable(), entry->request.tokens().size(), running_.size(), copy))
    return false;
  for (const Entry& other : running_) sequence.reuse_last_page(other.sequence, entry->reusable(), copy);

  entry->request.admit(sequence.length());
  if (entry->prefix_cache != PrefixCache::kBypassed)
    entry->prefix_cache = sequence.length() > 0 ? PrefixCache::kHit : PrefixCache::kMissed;
  running_.splice(running_.end(), waiting_, entry);
  return true;
}

Adapters Engine::running_adapters() const {
  Adapters adapters;
  for (const Entry& entry : running_) {
    if (entry.request.adapter()) adapters.emplace(entry.sequence.adapter(), entry.request.adapter());
  }
  return adapters;
}

/// Adapter pools and their programs are made on demand. If the device has no room for one, even without the
/// others, only the request that needs it fails. This then returns false, and `entry` no longer exists.
bool Engine::try_for(Entry& entry, const std::function<void()>& work) {
  latest_ = nullptr;
  std::string reason;
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      work();
      return true;
    } catch (const InputError& error) {
      if (!entry.request.adapter()) throw;
      reason = error.what();
      adapted_.clear();
    }
  }
  report(entry, Event{.id = entry.request.id(), .error = reason});
  remove_ended();
  return false;
}

/// A prompt has had all its pages since it was admitted.
bool Engine::has_pages_for(uint32_t steps) const {
  size_t missing = 0;
  for (const Entry& entry : running_) {
    if (entry.is_decoding())
      missing +=
          entry.sequence.missing_pages(entry.sequence.length() + std::min(steps, entry.request.draws_left()));
  }
  return missing <= model_.pages().free_pages();
}

/// How many steps the requests that decode may run before the scheduler has to look again.
uint32_t Engine::decode_steps() const {
  if (callbacks_.should_yield()) return 1;
  uint32_t steps = UINT32_MAX;
  for (const Entry& entry : running_) {
    if (!entry.is_decoding()) continue;
    steps = std::min(steps, multi_step_limit(entry.sequence.length()));
    if (!waiting_.empty()) steps = std::min(steps, entry.request.draws_left());
  }
  while (steps > 1 && !has_pages_for(steps)) steps /= 2;
  return steps;
}

/// Those that decode, and then the prompts.
std::vector<Engine::Entry*> Engine::entries_to_run() {
  std::vector<Entry*> entries;
  for (const auto is_wanted : {&Entry::is_decoding, &Entry::is_prefilling}) {
    for (Entry& entry : running_) {
      if ((entry.*is_wanted)()) entries.push_back(&entry);
    }
  }
  return entries;
}

/// A request that ends keeps its pages until the run is over, since steps that are queued still write to
/// them.
void Engine::run(Step step, std::span<Entry* const> entries) {
  entries = entries.first(step.segments.size());
  Runner::Listener listener;
  const auto needs_sampler = [&](size_t i) {
    return step.segments[i].sampled > 0 && entries[i]->needs_sampler();
  };
  if (std::ranges::any_of(std::views::iota(size_t{0}, entries.size()), needs_sampler)) {
    sampler_.load({&step.shape.sequences, 1});
    listener.sampling = sampling_for(entries);
    for (Segment& segment : step.segments) segment.settings = ops::no_draw();
  }
  listener.on_token = [&](size_t segment, Drawn drawn) {
    take(*entries[segment], std::move(drawn));
    return entries[segment]->is_active();
  };
  listener.goes_on = [&] {
    take_masks();
    return !callbacks_.should_yield() && is_still_right(entries) &&
           (!listener.sampling || std::ranges::any_of(entries, &Entry::needs_sampler));
  };
  latest_->run(step, step.shape.is_mixed() ? 1 : decode_steps(), listener);
  for (Entry* entry : entries) {
    if (!step.shape.is_mixed()) entry->sequence.unreserve();
    entry->sequence.cache_full_pages();
  }
  for (auto entry = running_.begin(); entry != running_.end();) {
    if (const auto own = entry++; own->status == Status::kMustRecompute) preempt(own);
  }
  remove_ended();
}

/// Whether no other request could decode beside these, or take the place of one.
bool Engine::is_still_right(std::span<Entry* const> entries) const {
  return (waiting_.empty() || std::ranges::all_of(entries, &Entry::is_active)) &&
         std::ranges::count_if(running_, &Entry::is_decoding) ==
             std::ranges::count_if(entries, &Entry::is_decoding);
}

Runner::Sampling Engine::sampling_for(std::span<Entry* const> entries) {
  const auto draw_at = [entries](size_t segment, uint32_t position) {
    Entry& entry = *entries[segment];
    entry.is_mask_late = entry.request.awaits_mask();
    return entry.is_mask_late ? std::nullopt : std::optional(entry.request.draw_at(position));
  };
  return {&sampler_, std::bind_front(&Engine::await_masks, this, entries), draw_at};
}

void Engine::take_masks(std::chrono::microseconds patience) {
  for (auto& [id, mask] : masks_.take(patience)) {
    Entry* const entry = find(id);
    if (entry == nullptr || entry->status == Status::kEnded || !entry->request.awaits_mask()) continue;
    entry->is_mask_late = false;
    report(*entry, entry->request.allow(std::move(mask)));
  }
}

/// Waiting is free while the step runs. After that it would hold up the rows that can draw.
void Engine::await_masks(std::span<Entry* const> entries, const std::function<bool()>& has_step_ended) {
  using Clock = std::chrono::steady_clock;
  const auto is_awaited = [](const Entry* entry) {
    return entry->is_active() && entry->request.awaits_mask() && !entry->is_mask_late;
  };
  const auto can_draw = [](const Entry* entry) {
    return entry->is_active() && !entry->request.awaits_mask();
  };
  std::optional<Clock::time_point> deadline;
  for (take_masks(); std::ranges::any_of(entries, is_awaited); take_masks(kMaskPollInterval)) {
    if (!deadline && has_step_ended()) deadline = Clock::now() + kMaskPatience;
    if (deadline && (std::ranges::any_of(entries, can_draw) || Clock::now() > *deadline)) return;
  }
}

void Engine::take(Entry& entry, Drawn drawn) {
  std::vector<float> logits = std::exchange(entry.logits, {});
  if (drawn.token == ops::kNoToken) {
    // One NaN in a chunk also spoils the rows before it, which may be in the prefix cache by now.
    entry.sequence.truncate(0);
    model_.pages().clear_prefix_cache();
    if (entry.prefix_cache == PrefixCache::kHit) {
      entry.prefix_cache = PrefixCache::kBypassed;
      entry.status = Status::kMustRecompute;
      return;
    }
  }
  report(entry, entry.request.take(std::move(drawn), std::move(logits)));
}

void Engine::preempt(std::list<Entry>::iterator entry) {
  entry->sequence.release();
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
