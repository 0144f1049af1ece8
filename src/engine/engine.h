// Continuous batching: which requests are in each step.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/decode.h"
#include "engine/prefill.h"
#include "engine/request.h"

namespace headrace::llm {

/// All the steps of a model, with or without an adapter pool. Each is compiled when it is first needed.
class Programs {
 public:
  explicit Programs(Model& model) : model_(model), prefill_(model) {}
  Programs(Model& model, const AdapterPool& pool)
      : model_(model),
        pool_(&pool),
        prefill_(model, {}, false, pool.extension({pool.shape(), pool.shape().ranks})) {}

  Prefill& prefill() { return prefill_; }

  /// The decode step for this many rows, whose adapters have this many ranks together.
  Decode& decode(uint32_t rows, uint32_t ranks = 0) {
    const uint32_t batch = batch_for(rows);
    const Lora lora(pool_ != nullptr ? pool_->shape() : PoolShape{}, ranks);
    const std::pair key(batch, lora.listed_ranks({.sequences = batch}));
    if (!decodes_.contains(key))
      decodes_.try_emplace(key, model_, batch, std::nullopt,
                           pool_ != nullptr ? pool_->extension(lora) : StepExtension{});
    return decodes_.at(key);
  }

  /// Compiles now for batches of up to `most_rows` rows, each with an adapter of up to `most_rank`.
  void load_all(uint32_t most_rows, uint32_t most_rank = 0) {
    for (uint32_t rows = 1; rows <= batch_for(most_rows); rows *= 2) {
      for (uint32_t ranks = 0; ranks <= rows * most_rank; ranks += kPageRanks) decode(rows, ranks);
    }
    prefill_.load_all();
  }

 private:
  Model& model_;
  const AdapterPool* pool_ = nullptr;
  Prefill prefill_;
  std::map<std::pair<uint32_t, uint32_t>, Decode> decodes_;  // by batch and listed ranks
};

/// The scheduler. Requests join the batch in the order in which they came, once there is a row for them,
/// pages for their prompt, and room for their adapter. If the pages run out, the youngest is pre-empted: it
/// returns to the head of the queue, and later recomputes what the prefix cache has not kept. One thread at a
/// time may use an engine.
class Engine {
 public:
  /// Neither callback may call the engine.
  struct Callbacks {
    std::function<void(Event)> on_event;
    std::function<bool()> should_yield;  // asked after each step: whether to end the iteration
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

  /// Runs one iteration: some prefill, and then decode steps until the batch should change. Returns false if
  /// there was nothing to do. After an exception, call preempt_all() or drop_all().
  bool advance();

  /// Sends every running request back to the queue, to go on from its latest event.
  void preempt_all();

  /// Ends every request, with no event. Unless `trust_cache`, it also empties the prefix cache.
  std::vector<RequestId> drop_all(bool trust_cache);

  Load load() const { return {running_.size(), waiting_.size(), preemptions_}; }
  /// The programs for steps without adapters.
  Programs& programs() { return *plain_; }
  /// The trace of the latest decode step.
  std::string trace() { return latest_ == nullptr ? "" : latest_->trace(); }

 private:
  /// kMustRecompute: its logits were not finite, which may be the fault of pages from the prefix cache.
  enum class Status : uint8_t { kActive, kMustRecompute, kEnded };
  enum class PrefixCache : uint8_t { kMissed, kHit, kBypassed };

  struct Entry {
    Entry(RequestState own, PagePool& pool)
        : request(std::move(own)), sequence(pool, request.adapter() ? request.adapter()->id : 0) {}

    /// All but the last token, which goes through the decode step since only that has the head.
    std::span<const int32_t> to_prefill() const {
      return request.tokens().first(request.tokens().size() - 1);
    }
    bool is_prefilling() const { return sequence.length() < to_prefill().size(); }
    bool is_decoding() const {
      return status == Status::kActive && !is_prefilling() && !request.awaits_mask();
    }

    RequestState request;
    Sequence sequence;
    Status status = Status::kActive;
    PrefixCache prefix_cache = PrefixCache::kMissed;
  };

  Entry* find(RequestId id);
  void grow_cache();
  bool admit();
  Adapters running_adapters() const;
  void drop_pool();
  void reshape_pool(const PoolShape& shape);
  void load_adapters(const Adapters& needed);
  bool try_for(Entry& entry, const std::function<void()>& work);
  bool prefill();
  bool decode(uint32_t most_steps);
  void take(Entry& entry, int32_t drawn);
  void preempt(std::list<Entry>::iterator entry);
  void report(Entry& entry, std::optional<Event> event);
  void remove_ended();

  Model& model_;
  Callbacks callbacks_;
  uint32_t most_rows_;
  std::optional<Programs> plain_;
  std::optional<AdapterPool> pool_;
  std::optional<Programs> adapted_;  // for pool_
  Decode* latest_ = nullptr;
  std::list<Entry> running_, waiting_;  // the oldest first
  uint64_t preemptions_ = 0;
};

}  // namespace headrace::llm
