// Continuous batching: which requests are in each step.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/adapter_runners.h"
#include "engine/drafter.h"
#include "engine/mixed_step.h"
#include "engine/request.h"
#include "engine/step_times.h"

namespace headrace::llm {

/// The scheduler. Requests join the batch in the order in which they came, once there is a row for them,
/// pages for their prompt, and room for their adapter. If the pages run out, the youngest is pre-empted: it
/// returns to the head of the queue, and later recomputes what the prefix cache has not kept. One thread at a
/// time may use an engine, but for allow() and has_masks().
class Engine {
 public:
  /// Neither callback may call the engine, but for allow().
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

  /// Later requests get these drafters, in place of the model's.
  void draft_with(Drafting drafting) { drafting_ = std::move(drafting); }

  void submit(RequestState request);
  /// It ignores a request that has ended. A cancelled one leaves its tokens in the prefix cache.
  void cancel(RequestId id);

  /// Answers a guided request's Event::wants_masks. If that comes before the next step ends, it costs no
  /// time. Otherwise the other requests go on without this one, or without its drafts.
  void allow(RequestId id, std::vector<TokenMask> masks) { masks_.put(id, std::move(masks)); }
  /// Whether advance() has yet to see a mask.
  bool has_masks() const { return !masks_.is_empty(); }

  /// Runs one iteration: a mixed step, or else rounds of drafts or decode steps until the batch should
  /// change. While prompts are left, it only queues the mixed step, and collects the one before. Returns
  /// false if there was nothing to do. After an exception, call preempt_all() or drop_all().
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
    Entry(RequestState own, Pages& pages)
        : request(std::move(own)), sequence(pages, request.adapter() ? request.adapter()->id : 0) {}

    /// Whether a step that is queued draws a token for it, which the next step is to take.
    bool awaits_draw() const {
      return sequence.queued_length() == request.tokens().size() && request.tokens_left() > 1;
    }
    /// The inputs that no step has been queued for. One that awaits its draw has a stand-in.
    std::span<const int32_t> remaining() const;
    /// The tokens that it may take from other requests. The rest must go through a step, to give logits.
    std::span<const int32_t> reusable() const {
      return request.tokens().first(prefix_cache == PrefixCache::kBypassed ? 0 : request.next_position());
    }
    bool is_active() const { return status == Status::kActive; }
    bool is_prefilling() const { return is_active() && remaining().size() > 1; }
    bool is_decoding() const {
      return is_active() && remaining().size() == 1 && !is_mask_late && sequence.rope_room() != 0;
    }
    bool has_outgrown_rope() const {
      return is_active() && !remaining().empty() && sequence.rope_room() == 0;
    }
    bool needs_sampler() const { return is_active() && request.needs_sampler(); }
    Segment segment(bool is_recurrent);
    void allow_for_missed_draws();
    uint32_t most_drafts() const;
    void follow_token(bool was_a_draft);

    RequestState request;
    Sequence sequence;
    Status status = Status::kActive;
    PrefixCache prefix_cache = PrefixCache::kMissed;
    bool is_mask_late = false;         // it has missed a draw, and joins no further run until the mask comes
    uint64_t turn = 0;                 // prompts fill a step in this order
    uint32_t queued_steps = 0;         // the mixed steps that refer to it
    std::vector<float> logits;         // of the row that is being taken, if it wants them
    std::unique_ptr<Drafter> drafter;  // unless it gets no drafts
    std::vector<int32_t> chain;        // the tokens of its segment of a round
    std::vector<int32_t> drafts;       // that the round under way verifies
    uint32_t accepted = 0;             // drafts, in its latest step
    uint32_t wary_steps = 0;           // for which it still expects to resume a quotation
  };

  struct Queued {
    template <class... Arguments>
    explicit Queued(std::vector<Entry*> own, Arguments&&... arguments)
        : entries(std::move(own)), step(std::forward<Arguments>(arguments)...) {}

    std::vector<Entry*> entries;  // of its segments
    MixedStep step;
  };

  Entry* find(RequestId id);
  void prepare_for_queue();
  Backlog backlog() const;
  uint32_t prompt_rows() const;
  void admit_for(uint32_t budget);
  bool follows_a_prompt(const Entry& entry);
  void mark(Entry& entry, uint32_t position) const;
  bool admit(std::list<Entry>::iterator entry);
  Adapters running_adapters() const;
  bool try_for(Entry& entry, const std::function<void()>& work);
  ByKind<size_t> missing_pages(uint32_t steps) const;
  bool has_pages_for(uint32_t steps) const { return model_.pages().has_free(missing_pages(steps)); }
  bool can_queue_ahead(uint32_t budget) const;
  uint32_t decode_steps() const;
  std::vector<Entry*> entries_to_run();
  Runner::Listener listener_for(Step& step, std::span<Entry* const> entries);
  void run_decode(Step step, std::span<Entry* const> entries);
  uint32_t most_span(uint32_t sequences) const;
  void expect_rounds(uint32_t length);
  bool expects_a_round(std::span<Entry* const> entries) const;
  uint32_t span_for(std::span<Entry* const> entries) const;
  std::optional<Step> plan_round(Runner& runner, std::span<Entry* const> entries, uint32_t ranks);
  void run_rounds(Step step, std::span<Entry* const> entries);
  void queue_mixed(Step step, std::vector<Entry*> entries);
  void collect_oldest();
  void cancel_queued();
  bool is_still_right(std::span<Entry* const> entries) const;
  Runner::Sampling sampling_for(std::span<Entry* const> entries);
  void take_masks(std::chrono::microseconds patience = {});
  void await_masks(std::span<Entry* const> entries, const std::function<bool()>& has_step_ended);
  void take(Entry& entry, Drawn drawn);
  void share_scores(const Entry& entry, const Event& event);
  void preempt(std::list<Entry>::iterator entry);
  void report(Entry& entry, std::optional<Event> event);
  void tidy();

  Model& model_;
  Callbacks callbacks_;
  Drafting drafting_;
  StepTimes step_times_;
  bool follows_a_round_ = false;
  uint32_t most_rows_;
  uint32_t most_sampled_ = kMaxBatch;  // rows in a step
  std::optional<Runner> plain_;
  AdapterRunners adapted_;
  Runner* latest_ = nullptr;
  Sampler sampler_;
  MaskQueue masks_;
  std::list<Entry> running_, waiting_;  // the oldest first
  std::list<Queued> queued_;            // at most one between iterations
  uint64_t preemptions_ = 0, turns_ = 0;
};

}  // namespace headrace::llm
