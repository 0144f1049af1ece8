#include "engine/engine.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace headrace::llm {
namespace {

/// How often a wait for masks looks at the step, and how long it outlasts a step in which no row can draw.
constexpr std::chrono::microseconds kMaskPollInterval{50}, kMaskPatience{20'000};

constexpr std::array<int32_t, 1> kStandIn{};

}  // namespace

std::span<const int32_t> Engine::Entry::remaining() const {
  if (awaits_draw()) return kStandIn;
  return request.inputs().subspan(std::min<size_t>(sequence.queued_length(), request.inputs().size()));
}

Segment Engine::Entry::segment(bool is_recurrent) {
  const uint32_t start = sequence.queued_length();
  Segment own{.sequence = &sequence,
              .tokens = remaining(),
              .settings = request.sampling(),
              .logits = request.wants_logits() ? &logits : nullptr,
              .most_steps = std::min(request.draws_left(), sequence.rope_room()),
              .takes_draw = awaits_draw()};
  own.sampled = own.end() - std::max(start, request.next_position());
  // A recurrent state can go back by a whole segment only, so a row that may miss its draw is one alone.
  if (is_recurrent && is_prefilling() && (request.awaits_mask() || request.may_lack_room(0)))
    own.cut(own.tokens.size() - 1);
  own.cut(sequence.tokens_to_mark());
  return own;
}

void Engine::Entry::allow_for_missed_draws() {
  if (request.is_guided() || request.may_lack_room(2 * multi_step_limit(0))) sequence.make_repeatable();
}

Engine::Engine(Model& model, Callbacks callbacks, uint32_t most_rows)
    : model_(model),
      callbacks_(std::move(callbacks)),
      drafting_(model.drafting()),
      step_times_(model.config(), model.device().machine(), model.costs()),
      most_rows_(most_rows),
      plain_(std::in_place, model),
      adapted_(model),
      sampler_(model) {
  require_batch(most_rows);
}

void Engine::load_all(const Adapters& expected) {
  plain_->load_all(most_rows_);
  sampler_.load(plain_->logit_sizes(most_rows_));
  try {
    sampler_.load(std::array{kMixedRows[1], kMixedRows[2], kMaxBatch});
  } catch (const InputError&) {
    most_sampled_ = kMixedRows.front();  // only scored prompts need more, in so small a batch
  }
  if (drafting_.make) {
    if (drafting_.fixed == 0 && most_rows_ > 1) step_times_.prepare();
    plain_->load_round(1, most_span(1));
  }
  if (expected.empty()) return;
  try {
    adapted_.load_all(expected, most_rows_);
  } catch (const InputError&) {
    adapted_.clear();  // there may yet be room for what a request needs
  }
}

void Engine::submit(RequestState request) {
  if (std::optional<Event> event = request.end_if_complete()) return callbacks_.on_event(std::move(*event));
  Entry& entry = waiting_.emplace_back(std::move(request), model_.pages());
  if (drafting_.make) entry.drafter = drafting_.make();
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
  tidy();
}

bool Engine::advance() {
  take_masks();
  tidy();
  if (running_.empty()) prepare_for_queue();
  const uint32_t budget = row_budget(plain_->costs(), backlog());
  admit_for(budget);
  if (!queued_.empty() && !can_queue_ahead(budget)) {
    collect_oldest();
    return true;
  }
  while (!has_pages_for(1)) preempt(std::prev(running_.end()));
  std::vector<Entry*> entries = entries_to_run();
  if (entries.empty()) return false;

  std::vector<Segment> wanted;
  wanted.reserve(entries.size());
  for (Entry* entry : entries) wanted.push_back(entry->segment(model_.pages().has(kRecurrent)));
  wanted = cut_to_fit(wanted, UINT32_MAX, most_sampled_);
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
    std::optional<Step> round = plan_round(runner, entries, total_rank(adapters));
    step = round ? std::move(*round) : runner.plan(wanted, budget, total_rank(adapters));
    latest_ = &runner;
  };
  if (!try_for(user, plan)) return true;

  follows_a_round_ = step.shape.is_round();
  entries.resize(step.segments.size());
  if (step.shape.is_round()) {
    run_rounds(std::move(step), entries);
  } else if (step.shape.is_mixed()) {
    queue_mixed(std::move(step), std::move(entries));
  } else if (queued_.empty()) {
    run_decode(std::move(step), entries);
  } else {
    collect_oldest();
  }
  return true;
}

void Engine::preempt_all() {
  cancel_queued();
  tidy();
  while (!running_.empty()) preempt(std::prev(running_.end()));
}

std::vector<RequestId> Engine::drop_all(bool trust_cache) {
  cancel_queued();
  running_.splice(running_.end(), waiting_);
  std::vector<RequestId> ids;
  for (Entry& entry : running_) {
    ids.push_back(entry.request.id());
    entry.status = Status::kEnded;
  }
  tidy();
  if (!trust_cache) model_.pages().clear_prefix_cache();
  return ids;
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
/// While a step is queued the others cannot be destroyed, so that is collected, for the caller to try again.
bool Engine::try_for(Entry& entry, const std::function<void()>& work) {
  latest_ = nullptr;
  std::string reason;
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      work();
      return true;
    } catch (const InputError& error) {
      if (!entry.request.adapter()) throw;
      if (!queued_.empty()) {
        collect_oldest();
        return false;
      }
      reason = error.what();
      adapted_.clear();
    }
  }
  report(entry, Event{.id = entry.request.id(), .error = reason});
  tidy();
  return false;
}

/// What this many decode steps need, and a token of each prompt.
ByKind<size_t> Engine::missing_pages(uint32_t steps) const {
  ByKind<size_t> missing{};
  for (const Entry& entry : running_) {
    if (!entry.is_decoding() && !entry.is_prefilling()) continue;
    const uint32_t tokens = entry.is_decoding() ? std::min(steps, entry.request.draws_left()) : 1;
    entry.sequence.add_missing(entry.sequence.queued_length() + tokens, missing);
  }
  return missing;
}

/// Not if the next step would be smaller for lack of the pages that the queued one will free.
bool Engine::can_queue_ahead(uint32_t budget) const {
  ByKind<size_t> missing = missing_pages(1);
  uint32_t rows = 0;
  for (const Entry& entry : running_) {
    if (!entry.is_prefilling()) continue;
    const auto chunk = std::min<uint32_t>(entry.remaining().size(), budget - rows);
    entry.sequence.add_missing(entry.sequence.queued_length() + chunk, missing);
    rows += chunk;
  }
  return rows > 0 && model_.pages().has_free(missing);
}

/// How many steps the requests that decode may run before the scheduler has to look again.
uint32_t Engine::decode_steps() const {
  if (callbacks_.should_yield() || std::ranges::any_of(running_, &Entry::is_prefilling)) return 1;
  uint32_t steps = UINT32_MAX;
  for (const Entry& entry : running_) {
    if (!entry.is_decoding()) continue;
    steps = std::min(steps, multi_step_limit(entry.sequence.length()));
    if (!waiting_.empty()) steps = std::min(steps, entry.request.draws_left());
  }
  while (steps > 1 && !has_pages_for(steps)) steps /= 2;
  return steps;
}

/// Those that decode, and then the prompts by their turns.
std::vector<Engine::Entry*> Engine::entries_to_run() {
  std::vector<Entry*> entries, prompts;
  for (Entry& entry : running_) {
    if (entry.is_decoding()) entries.push_back(&entry);
    if (entry.is_prefilling()) prompts.push_back(&entry);
  }
  std::ranges::sort(prompts, {}, &Entry::turn);
  entries.insert(entries.end(), prompts.begin(), prompts.end());
  return entries;
}

/// `entries` must last as long as the listener.
Runner::Listener Engine::listener_for(Step& step, std::span<Entry* const> entries) {
  Runner::Listener listener;
  const auto needs_sampler = [&](size_t i) {
    return step.segments[i].sampled > 0 && entries[i]->needs_sampler();
  };
  if (std::ranges::any_of(std::views::iota(size_t{0}, entries.size()), needs_sampler)) {
    sampler_.load(std::array{step.shape.sampled_rows()});
    listener.sampling = sampling_for(entries);
    for (Segment& segment : step.segments) segment.settings = ops::no_draw();
  }
  listener.on_token = [this, entries](size_t segment, Drawn drawn) {
    if (entries[segment]->is_active()) take(*entries[segment], std::move(drawn));
    return entries[segment]->is_active();
  };
  return listener;
}

/// A request that ends keeps its pages until the run is over, since steps that are queued still write to
/// them.
void Engine::run_decode(Step step, std::span<Entry* const> entries) {
  Runner::Listener listener = listener_for(step, entries);
  listener.goes_on = [&] {
    take_masks();
    return !callbacks_.should_yield() && is_still_right(entries) &&
           (!listener.sampling || std::ranges::any_of(entries, &Entry::needs_sampler));
  };
  // If a round is wanted already, it has no pages or no program, and is not worth a stop after every step.
  if (drafting_.learns_from_decode && span_for(entries) == 1) {
    const auto wants_round = [&] { return span_for(entries) > 1; };
    if (latest_->costs().can_cancel) {
      listener.stops_at_once = wants_round;
    } else {
      listener.goes_on = [=, goes_on = listener.goes_on] { return goes_on() && !wants_round(); };
    }
  }
  latest_->run(step, expects_a_round(entries) ? 1 : decode_steps(), listener);
  for (Entry* entry : entries) {
    if (!entry->is_prefilling()) entry->sequence.unreserve();
  }
  tidy();
}

/// The device's queue holds a step, its draws and the next step. The host plans that while the first runs.
void Engine::queue_mixed(Step step, std::vector<Entry*> entries) {
  const bool reads_logits = std::ranges::any_of(step.segments, &Segment::logits);  // which have one copy
  Runner::Listener listener = listener_for(step, entries);
  const MixedStep* const before = queued_.empty() ? nullptr : &queued_.front().step;
  const Queued& latest =
      queued_.emplace_back(std::move(entries), *latest_, std::move(step), std::move(listener), before);
  for (Entry* entry : latest.entries) {
    entry->queued_steps += 1;
    // A prompt that is scored takes all of a step's sampled rows, and so many more steps than another.
    if (entry->request.is_scoring()) entry->turn = ++turns_;
  }
  if (before != nullptr) collect_oldest();
  if (queued_.empty()) return;
  queued_.front().step.queue_draws();
  if (reads_logits || backlog().prompts == 0) collect_oldest();
}

void Engine::collect_oldest() {
  const bool is_finite = queued_.front().step.collect(queued_.size() > 1 ? &queued_.back().step : nullptr);
  for (Entry* entry : queued_.front().entries) entry->queued_steps -= 1;
  queued_.pop_front();
  if (!is_finite) cancel_queued();
  tidy();
}

void Engine::cancel_queued() {
  for (Entry& entry : running_) entry.queued_steps = 0;
  for (Queued& queued : std::exchange(queued_, {})) queued.step.cancel();
}

/// Whether no other request could decode beside these, or take the place of one.
bool Engine::is_still_right(std::span<Entry* const> entries) const {
  return (waiting_.empty() || std::ranges::all_of(entries, &Entry::is_active)) &&
         std::ranges::count_if(running_, &Entry::is_decoding) ==
             std::ranges::count_if(entries, &Entry::is_decoding);
}

Runner::Sampling Engine::sampling_for(std::span<Entry* const> entries) {
  const auto draw_at = [entries](size_t segment, uint32_t position) -> std::optional<Draw> {
    Entry& entry = *entries[segment];
    if (!entry.is_active()) return Draw{};
    entry.is_mask_late = entry.request.awaits_mask();
    return entry.request.draw_at(position, entry.drafts);
  };
  return {&sampler_, std::bind_front(&Engine::await_masks, this, entries), draw_at};
}

void Engine::take_masks(std::chrono::microseconds patience) {
  for (auto& [id, masks] : masks_.take(patience)) {
    Entry* const entry = find(id);
    if (entry == nullptr || entry->status == Status::kEnded || !entry->request.is_asking()) continue;
    entry->is_mask_late = false;
    report(*entry, entry->request.allow(std::move(masks)));
  }
}

/// Waiting is free while the step runs. After that it would hold up the rows that have all their masks.
void Engine::await_masks(std::span<Entry* const> entries, const std::function<bool()>& has_step_ended) {
  using Clock = std::chrono::steady_clock;
  const auto is_awaited = [](const Entry* entry) {
    return entry->is_active() && entry->request.is_asking() && !entry->is_mask_late;
  };
  const auto can_draw = [](const Entry* entry) { return entry->is_active() && !entry->request.is_asking(); };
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
    entry.sequence.clear();
    model_.pages().clear_prefix_cache();
    if (entry.prefix_cache == PrefixCache::kHit) {
      entry.prefix_cache = PrefixCache::kBypassed;
      entry.status = Status::kMustRecompute;
      return;
    }
  }
  const bool shares_step = drawn.shares_step;
  std::optional<Event> event = entry.request.take(std::move(drawn), std::move(logits));
  if (event && event->token) {
    event->shares_step = shares_step;
    entry.follow_token(shares_step);
  }
  if (event && !event->prompt_logprobs.empty()) share_scores(entry, *event);
  report(entry, std::move(event));
}

/// The other choices of a scored prompt have waited for this.
void Engine::share_scores(const Entry& entry, const Event& event) {
  for (Entry& other : waiting_) {
    if (!other.is_active()) continue;
    other.request.share_scores(entry.request, event);
    report(other, other.request.end_if_complete());
  }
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

/// Removes the requests that have ended, and pre-empts those that cannot go on from what they have.
void Engine::tidy() {
  const auto is_over = [](const Entry& entry) {
    return entry.status == Status::kEnded && entry.queued_steps == 0;
  };
  for (std::list<Entry>* entries : {&running_, &waiting_}) {
    for (Entry& entry : *entries) {
      if (is_over(entry)) entry.sequence.release();
    }
    std::erase_if(*entries, is_over);
  }
  for (auto end = running_.end(); end != running_.begin();) {
    const auto entry = std::prev(end);
    entry->allow_for_missed_draws();
    if (entry->queued_steps == 0 && (entry->status == Status::kMustRecompute || entry->has_outgrown_rope() ||
                                     !entry->sequence.can_go_on())) {
      preempt(entry);
    } else {
      --end;
    }
  }
}

}  // namespace headrace::llm
