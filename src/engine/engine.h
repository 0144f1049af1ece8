// Continuous batching: which requests are in each step.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/programs.h"
#include "engine/request.h"
#include "models/step.h"

namespace headrace::llm {

/// Requests join the batch in the order in which they came, once there is a row for them, pages for their
/// prompt, and room for their adapter. If the pages run out, the youngest goes back to the head of the queue,
/// and later computes again whatever the cache has not kept. One thread at a time may use an engine.
class Engine {
 public:
  /// Neither may call the engine.
  struct Client {
    std::function<void(Event)> hear;
    std::function<bool()> has_news;  // asked after each step: whether to end the turn
  };

  struct Load {
    size_t running = 0, waiting = 0;
    uint64_t pauses = 0;  // so far
  };

  Engine(Model& model, Client client, uint32_t most_rows = kMaxBatch);

  /// Compiles the steps of requests with no adapter or one of these, which otherwise happens on demand. Call
  /// it before any request.
  void load_all(const Adapters& expected = {});

  void submit(Answer answer);
  /// These two ignore a request that has ended. A cancelled one leaves its tokens in the cache.
  void cancel(RequestId id);
  void allow(RequestId id, TokenMask mask);

  /// Takes a turn: a share of the prompts, and then decode steps until the batch should change. Returns false
  /// if there was nothing to do. After an exception, call one of the next two.
  bool advance();

  /// Sends every running request back to the queue, to go on from its latest event.
  void pause_all();

  /// Ends every request, with no event. Unless `trust_cache`, that is emptied.
  std::vector<RequestId> drop_all(bool trust_cache);

  Load load() const { return {running_.size(), waiting_.size(), pauses_}; }
  /// Those without adapters.
  Programs& programs() { return plain_; }
  /// Of the latest decode step.
  std::string trace() { return latest_ == nullptr ? "" : latest_->trace(); }

 private:
  struct Entry {
    Entry(Answer own, PagePool& pool)
        : answer(std::move(own)), sequence(pool, answer.adapter() ? answer.adapter()->id : 0) {}

    /// The last token goes through the decode step, which has the head.
    std::span<const int32_t> known() const { return answer.tokens().first(answer.tokens().size() - 1); }
    bool is_reading() const { return sequence.length() < known().size(); }
    bool is_decoding() const { return !has_ended && !must_redo && !is_reading() && !answer.awaits_mask(); }

    Answer answer;
    Sequence sequence;
    bool has_ended = false;
    bool has_borrowed = false;  // some of its keys and values come from the cache
    bool must_redo = false;     // its logits were not finite, which may have been the fault of those
    bool shuns_cache = false;
  };

  Entry* find(RequestId id);
  bool admit();
  Adapters running_adapters() const;
  void drop_bank();
  void shape_bank(const BankShape& shape);
  void seat(const Adapters& needed);
  bool try_for(Entry& entry, const std::function<void()>& work);
  bool read_prompts();
  bool decode(uint32_t most_steps);
  void take(Entry& entry, int32_t drawn);
  void pause(std::list<Entry>::iterator entry);
  void report(Entry& entry, std::optional<Event> event);
  void remove_ended();

  Model& model_;
  Client client_;
  uint32_t most_rows_;
  Programs plain_;
  std::optional<Bank> bank_;
  std::optional<Programs> adapted_;
  Decode* latest_ = nullptr;
  std::list<Entry> running_, waiting_;  // the oldest first
  uint64_t pauses_ = 0;
};

}  // namespace headrace::llm
