// Continuous batching: which requests are in each step.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/request.h"
#include "engine/runner.h"

namespace headrace::llm {

/// The scheduler. Requests join the batch in the order in which they came, once there is a row for them,
/// pages for their prompt, and room for their adapter. If the pages run out, the youngest is pre-empted: it
/// returns to the head of the queue, and later recomputes what the prefix cache has not kept. One thread at a
/// time may use an engine.
class Engine {
 public:
  /// Neither callback may call the engine.
  struct Callbacks {
    std::function<void(Event)> on_event;
    std::function<bool()> should_yield;  // asked around each decode step: whether to end the iteration
  };

  struct Load {
    size_t running = 0, waiting = 0;
    uint64_t preemptions = 0;  // so far
  };

  Engine(Model& model, Callbacks callbacks, uint32_t most_rows = kMaxBatch);

  /// Compiles the steps of requests with no adapter or one of these, which otherwise happens on demand. Call
  /// it before any request.
  void load_all(const Adapters& expected = {});

  void submit(RequestState request);
  /// These two ignore a request that has ended. A cancelled one leaves its tokens in the prefix cache.
  void cancel(RequestId id);
  void allow(RequestId id, TokenMask mask);

  /// Runs one iteration: a mixed step, or else decode steps until the batch should change. Returns false if
  /// there was nothing to do. After an exception, call preempt_all() or drop_all().
  bool advance();

  /// Sends every running request back to the queue, to go on from its latest event.
  void preempt_all();

  /// Ends every request, with no event. Unless `trust_cache`, it also empties the prefix cache.
  std::vector<RequestId> drop_all(bool trust_cache);

  Load load() const { return {running_.size(), waiting_.size(), preemptions_}; }
  /// The runner for steps without adapters.
  Runner& runner() { return *plain_; }
  /// The trace of the latest step.
  std::string trace() { return latest_ == nullptr ? "" : latest_->trace(); }

 private:
  /// kMustRecompute: its logits were not finite, which may be the fault of pages from the prefix cache.
  enum class Status : uint8_t { kActive, kMustRecompute, kEnded };
  enum class PrefixCache : uint8_t { kMissed, kHit, kBypassed };

  struct Entry {
    Entry(RequestState own, PagePool& pool)
        : request(std::move(own)), sequence(pool, request.adapter() ? request.adapter()->id : 0) {}

    /// The tokens that are not in the KV cache. There are none while it waits for a mask.
    std::span<const int32_t> remaining() const { return request.tokens().subspan(sequence.length()); }
    /// The tokens that it may take from other requests. The last must go through a step, to give logits.
    std::span<const int32_t> reusable() const {
      return request.tokens().first(prefix_cache == PrefixCache::kBypassed ? 0 : request.tokens().size() - 1);
    }
    bool is_prefilling() const { return status == Status::kActive && remaining().size() > 1; }
    bool is_decoding() const { return status == Status::kActive && remaining().size() == 1; }

    RequestState request;
    Sequence sequence;
    Status status = Status::kActive;
    PrefixCache prefix_cache = PrefixCache::kMissed;
  };

  Entry* find(RequestId id);
  void prepare_for_queue();
  Backlog backlog() const;
  void admit_for(uint32_t budget);
  bool follows_a_prompt(const Entry& entry) const;
  bool admit(std::list<Entry>::iterator entry);
  Adapters running_adapters() const;
  void drop_pool();
  void reshape_pool(const PoolShape& shape);
  void load_adapters(const Adapters& needed);
  bool try_for(Entry& entry, const std::function<void()>& work);
  bool has_pages_for(uint32_t steps) const;
  uint32_t decode_steps() const;
  std::vector<Entry*> entries_to_run();
  void run(const Step& step, std::span<Entry* const> entries);
  void take(Entry& entry, int32_t drawn);
  void preempt(std::list<Entry>::iterator entry);
  void report(Entry& entry, std::optional<Event> event);
  void remove_ended();

  Model& model_;
  Callbacks callbacks_;
  uint32_t most_rows_;
  std::optional<Runner> plain_;
  std::optional<AdapterPool> pool_;
  std::optional<Runner> adapted_;  // for pool_
  Runner* latest_ = nullptr;
  std::list<Entry> running_, waiting_;  // the oldest first
  uint64_t preemptions_ = 0;
};

}  // namespace headrace::llm
