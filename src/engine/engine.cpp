#include "engine/engine.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace headrace::llm {

Engine::Engine(Model& model, Client client, uint32_t most_rows)
    : model_(model), client_(std::move(client)), most_rows_(most_rows), plain_(model) {
  require_batch(most_rows);
}

/// The bank has room for any one adapter. A larger one would slow the tall steps of those who never fill it.
void Engine::load_all(const Adapters& expected) {
  plain_.load_all(most_rows_);
  if (expected.empty()) return;
  BankShape shape;
  uint32_t most_rank = 0;
  for (const auto& adapter : expected) {
    shape = Bank::shape_for({adapter}, shape);
    most_rank = std::max(most_rank, total_rank({adapter}));
  }
  try {
    shape_bank(shape);
    adapted_->load_all(most_rows_, most_rank);
  } catch (const InputError&) {
    drop_bank();  // there may yet be room for what a request needs
  }
}

void Engine::submit(Answer answer) {
  if (answer.tokens_left() == 0) return client_.hear({.id = answer.id(), .finish = FinishReason::kLength});
  waiting_.emplace_back(std::move(answer), model_.pages());
}

Engine::Entry* Engine::find(RequestId id) {
  for (std::list<Entry>* entries : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*entries, id, [](const Entry& entry) { return entry.answer.id(); });
    if (found != entries->end()) return &*found;
  }
  return nullptr;
}

void Engine::cancel(RequestId id) {
  if (Entry* const entry = find(id)) entry->has_ended = true;
  remove_ended();
}

void Engine::allow(RequestId id, TokenMask mask) {
  if (Entry* const entry = find(id)) report(*entry, entry->answer.allow(std::move(mask)));
  remove_ended();
}

bool Engine::advance() {
  // A prompt that has had a share may need another, or have a successor.
  const bool has_read = read_prompts();
  return decode(has_read ? 1 : UINT32_MAX) || has_read;
}

void Engine::pause_all() {
  remove_ended();
  while (!running_.empty()) pause(std::prev(running_.end()));
}

std::vector<RequestId> Engine::drop_all(bool trust_cache) {
  running_.splice(running_.end(), waiting_);
  std::vector<RequestId> ids;
  for (Entry& entry : running_) {
    ids.push_back(entry.answer.id());
    entry.has_ended = true;
  }
  remove_ended();
  if (!trust_cache) model_.pages().forget();
  return ids;
}

/// Takes the head of the queue, if there is room for it in the batch.
bool Engine::admit() {
  if (waiting_.empty() || running_.size() == most_rows_) return false;
  Entry& entry = waiting_.front();
  const std::shared_ptr<const Adapter>& adapter = entry.answer.adapter();
  Adapters needed = running_adapters();
  if (adapter) needed.emplace(adapter->id, adapter);
  if (total_rank(needed) > kMaxRanks) return false;

  // With a page to spare for each other request, it is not paused at once.
  if (!entry.sequence.resume(entry.known().first(entry.shuns_cache ? 0 : entry.known().size()),
                             entry.answer.tokens().size(), running_.size(),
                             std::bind_front(&Model::copy_page, &model_))) {
    return false;
  }
  entry.answer.admit(entry.sequence.length());
  entry.has_borrowed = entry.sequence.length() > 0;
  running_.splice(running_.end(), waiting_, waiting_.begin());
  if (adapter) try_for(entry, [&] { seat(needed); });
  return true;
}

Adapters Engine::running_adapters() const {
  Adapters adapters;
  for (const Entry& entry : running_) {
    if (entry.answer.adapter()) adapters.emplace(entry.sequence.adapter(), entry.answer.adapter());
  }
  return adapters;
}

/// Banks and their programs are made on demand. If the device has no room for one, that fails the entry which
/// needs it and no other. The entry is then gone.
bool Engine::try_for(Entry& entry, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const InputError& error) {
    if (!entry.answer.adapter()) throw;
    report(entry, Event{.id = entry.answer.id(), .error = error.what()});
    remove_ended();
    // The bank may have grown for it, or gone to make room.
    drop_bank();
    if (const Adapters others = running_adapters(); !others.empty()) seat(others);
    return false;
  }
}

void Engine::drop_bank() {
  latest_ = nullptr;
  adapted_.reset();
  bank_.reset();
}

void Engine::shape_bank(const BankShape& shape) {
  if (bank_ && shape == bank_->shape()) return;
  drop_bank();
  bank_.emplace(model_, shape);
  adapted_.emplace(model_, &*bank_);
}

void Engine::seat(const Adapters& needed) {
  shape_bank(Bank::shape_for(needed, bank_ ? bank_->shape() : BankShape{}));
  bank_->seat(needed);
}

/// One prompt is read at a time, so that the next finds in the cache what they have in common. While others
/// wait for a token, a turn has about one step of prompts.
bool Engine::read_prompts() {
  const Prefill& limits = plain_.prefill();
  const bool is_alone = std::ranges::all_of(running_, &Entry::is_reading);
  const uint32_t share = is_alone ? limits.most_rows() : limits.fair_rows();
  uint32_t spent = 0;
  while (spent < share) {
    if (running_.empty() || !running_.back().is_reading()) {
      if (admit()) continue;
      break;
    }
    Entry& entry = running_.back();
    std::span<const int32_t> unread = entry.known().subspan(entry.sequence.length());
    if (spent > 0 && unread.size() > share - spent) break;

    Prefill& prefill = (entry.answer.adapter() ? *adapted_ : plain_).prefill();
    unread = unread.first(std::min<size_t>(unread.size(), share));
    if (!try_for(entry, [&] { prefill.run(entry.sequence, unread); })) continue;
    entry.sequence.reserve(entry.answer.tokens().size());  // what dead rows gave back
    entry.sequence.publish();
    // However short it is, a step reads all the weights.
    for (const uint32_t rows : prefill.chunks()) spent += std::max(rows, limits.fair_rows() / 4);
    if (client_.has_news()) break;
  }
  return spent > 0;
}

bool Engine::decode(uint32_t most_steps) {
  std::vector<Entry*> entries;
  std::vector<Decode::Row> rows;
  uint32_t steps = most_steps, longest = 0;
  for (Entry& entry : running_) {
    if (!entry.is_decoding()) continue;
    Answer& answer = entry.answer;
    entries.push_back(&entry);
    rows.push_back({&entry.sequence, answer.tokens().back(), answer.sampling(), answer.logits_wanted()});
    steps = std::min(steps, answer.draws_on_host() ? 1 : answer.tokens_left());
    longest = std::max(longest, entry.sequence.length());
  }
  if (rows.empty()) return false;

  const auto has_pages = [&] {
    size_t lacking = 0;
    for (const Decode::Row& row : rows) lacking += row.sequence->lacks(row.sequence->length() + steps);
    return lacking <= model_.pages().free_pages();
  };
  steps = std::min(steps, stretch_from(longest));
  while (steps > 1 && !has_pages()) steps /= 2;
  if (!has_pages()) {
    pause(std::prev(running_.end()));
    decode(1);
    return true;
  }

  // The youngest that has an adapter, if any has.
  Entry& user = *std::ranges::max(std::views::reverse(entries), {},
                                  [](Entry* entry) { return entry->sequence.adapter() != 0; });
  Programs& programs = user.answer.adapter() ? *adapted_ : plain_;
  if (!try_for(user, [&] { latest_ = &programs.decode(rows.size(), total_rank(running_adapters())); }))
    return true;
  latest_->run(rows, steps, [&](std::span<const int32_t> tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) take(*entries[i], tokens[i]);
    return std::ranges::all_of(entries, &Entry::is_decoding) && !client_.has_news();
  });
  for (const Decode::Row& row : rows) {
    row.sequence->unreserve();
    row.sequence->publish();
  }
  for (auto entry = running_.begin(); entry != running_.end();) {
    if (const auto own = entry++; own->must_redo) pause(own);
  }
  remove_ended();
  return true;
}

void Engine::take(Entry& entry, int32_t drawn) {
  if (drawn == ops::kNoToken) {
    // One NaN in a chunk of a prompt spoils the rows before it too, which others may have found in the cache.
    entry.sequence.truncate(0);
    model_.pages().forget();
    entry.must_redo = entry.shuns_cache = entry.has_borrowed;
  }
  if (!entry.must_redo) report(entry, entry.answer.take(drawn));
}

void Engine::pause(std::list<Entry>::iterator entry) {
  entry->sequence.release();
  entry->answer.rewind();
  entry->must_redo = false;
  waiting_.splice(waiting_.begin(), running_, entry);
  pauses_ += 1;
}

void Engine::report(Entry& entry, std::optional<Event> event) {
  if (!event) return;
  entry.has_ended = event->is_last();
  client_.hear(std::move(*event));
}

void Engine::remove_ended() {
  for (std::list<Entry>* entries : {&running_, &waiting_}) {
    for (Entry& entry : *entries) {
      if (entry.has_ended) entry.sequence.release();
    }
    std::erase_if(*entries, std::mem_fn(&Entry::has_ended));
  }
}

}  // namespace headrace::llm
