// The scheduler of one warp. Lane 0 runs its tasks, and calls on the others to steal and for loops.
//
// A task that has started stays here, so all but the deque is private, and lies in shared memory. Tasks never
// resume each other: a GPU has no tail calls, and a kilobyte of stack. They name the next one and return.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

#include "headrace/async/detail/arena.h"
#include "headrace/async/detail/deque.h"
#include "headrace/async/detail/frame.h"
#include "headrace/async/detail/pocket.h"
#include "headrace/async/detail/slots.h"
#include "headrace/async/detail/watch.h"

namespace headrace::async::detail {

/// Work for every lane.
struct LaneWork {
  void (*run)(const LaneWork&);
};

class Executor {
 public:
  HEADRACE_ASYNC Executor(const Plan& plan, uint32_t index, std::byte* slots)
      : plan_(plan), index_(index), watch_(plan, index), slots_(slots, plan.slots, plan.slot_bytes) {}

  HEADRACE_ASYNC uint32_t index() const { return index_; }
  HEADRACE_ASYNC uint32_t count() const { return plan_.executors; }
  HEADRACE_ASYNC Slots& slots() { return slots_; }
  HEADRACE_ASYNC Watch& watch() { return watch_; }

  /// For all lanes. It returns when the run has ended, which it also does once `is_abandoned()`.
  template <class Abandoned>
  HEADRACE_ASYNC void run(Abandoned is_abandoned) {
    for (uint32_t victims = index_ + 1;;) {
      const Need own_need = lane() == 0 ? run_tasks(is_abandoned) : Need::kExit;
      sync_lanes();
      const auto need = static_cast<Need>(from_lane(0, static_cast<uint32_t>(own_need)));
      if (need == Need::kExit) break;
      if (need == Need::kAllLanes) {
        lane_work_->run(*lane_work_);
      } else {
        if (Frame* const stolen = Deque::steal(plan_, victims)) next_ = stolen;
        victims += kLanes;
      }
      sync_lanes();
    }
    if (lane() == 0) leave();
    sync_lanes();
  }

  /// Ends the run, and returns null, if the arena is exhausted.
  HEADRACE_ASYNC void* allocate(uint32_t bytes) {
    void* const frame = arena_.allocate(plan_, index_, bytes);
    if (frame == nullptr) watch_.fault(Ending::kExhausted, {}, bytes, 0);
    return frame;
  }

  HEADRACE_ASYNC void free(void* frame) { arena_.free(plan_, index_, frame); }

  /// Likewise, but in the pocket while that has room.
  HEADRACE_ASYNC void* allocate_local(uint32_t bytes) {
    void* const frame = pocket_.allocate(bytes);
    return frame != nullptr ? frame : allocate(bytes);
  }

  HEADRACE_ASYNC void free_local(void* frame, uint32_t bytes) {
    if (pocket_.holds(frame)) return pocket_.free(frame, bytes);
    free(frame);
  }

  /// A task stays here if no thief could reach its frame, or the deque has no room.
  HEADRACE_ASYNC void spawn(Frame& frame) {
    watch_.count_spawned();
    if (pocket_.holds(&frame) || !deque_.push(plan_, index_, frame)) queue_.push(frame);
  }

  // The running task calls one of these three as it suspends.

  HEADRACE_ASYNC void go_on_with(Frame& frame) { next_ = &frame; }

  HEADRACE_ASYNC void enqueue(Frame& frame, Wait* wait) {
    frame.wait = wait;
    queue_.push(frame);
  }

  HEADRACE_ASYNC void call_lanes(Frame& frame, const LaneWork& work) {
    next_ = &frame;
    lane_work_ = &work;
  }

  /// Destroys a task wherever it has got to, and those that it awaits, from the innermost out.
  [[gnu::noinline]] HEADRACE_ASYNC void destroy(Frame& task) {
    Frame* frame = &task;
    while (frame->callee != nullptr) frame = frame->callee;
    if (frame->is_queued) queue_.remove(*frame);
    while (frame != &task) std::exchange(frame, frame->parent)->handle.destroy();
    task.handle.destroy();
  }

 private:
  enum class Need : uint32_t { kExit, kAllLanes, kTheft };

  /// A look at the ending is a trip to L2, and a hot line if every idle warp makes it all the time.
  static constexpr uint32_t kTurnsPerCheck = 256, kIdleRoundsPerCheck = 16;
  /// So is a theft, and the tasks that wait here should not wait for many.
  static constexpr uint32_t kIdleRoundsPerTheft = 8;

  /// A *round* gives each task in the queue one turn, and then starts the newest in the deque. An executor
  /// that waits for a copy is not idle: the copy will land sooner than a trip to L2 would return.
  template <class Abandoned>
  HEADRACE_ASYNC Need run_tasks(Abandoned is_abandoned) {
    const auto has_ended = [&] {
      if (is_abandoned()) watch_.end(Ending::kAbandoned);
      return watch_.has_ended();
    };
    lane_work_ = nullptr;
    while (++turns_ % kTurnsPerCheck != 0 || !has_ended()) {
      if (Frame* const frame = next_ != nullptr ? std::exchange(next_, nullptr) : take_turn()) {
        has_moved_ = true;
        frame->handle.resume();
        if (lane_work_ != nullptr) return Need::kAllLanes;
      } else if (!begin_round() && !slots_.any_busy()) {
        watch_.settle_up();
        if (++idle_rounds_ % kIdleRoundsPerCheck == 0 && has_ended()) break;
        nap();
        if (queue_.size() == 0 || idle_rounds_ % kIdleRoundsPerTheft == 0) return Need::kTheft;
      }
    }
    return Need::kExit;
  }

  /// The next task of this round that can go on.
  HEADRACE_ASYNC Frame* take_turn() {
    while (round_left_ != 0 && queue_.size() != 0) {
      round_left_ -= 1;
      Frame& frame = queue_.pop();
      Wait* const wait = frame.wait;
      if (wait == nullptr || wait->is_over == nullptr || wait->is_over(*wait)) return &frame;
      queue_.push(frame);
    }
    return nullptr;
  }

  /// False if the last round got nowhere, and there is nothing new to start.
  HEADRACE_ASYNC bool begin_round() {
    round_left_ = queue_.size();
    next_ = deque_.pop(plan_, index_);
    return std::exchange(has_moved_, false) || next_ != nullptr;
  }

  HEADRACE_ASYNC void leave() {
    while (queue_.size() != 0) {
      if (const Wait* const wait = queue_.pop().wait) watch_.report(*wait);
    }
    slots_.settle_all();
  }

  Plan plan_;
  uint32_t index_;
  Frame* next_ = nullptr;
  const LaneWork* lane_work_ = nullptr;
  FrameQueue queue_;
  uint32_t round_left_ = 0, turns_ = 0, idle_rounds_ = 0;
  bool has_moved_ = false;
  Deque deque_;
  Watch watch_;
  Arena arena_;
  Slots slots_;
  Pocket pocket_;
};

HEADRACE_ASYNC inline Executor& executor() { return *static_cast<Executor*>(executor_storage()); }

/// An awaiter that suspends until `Self::poll()` holds. The task then runs at once, so a poll that succeeds
/// may take something, and no cancellation can come between.
template <class Self>
class [[nodiscard]] Polled : protected Wait {
 public:
  HEADRACE_ASYNC bool await_ready() { return is_ready(*this); }

  template <class Promise>
  HEADRACE_ASYNC void await_suspend(std::coroutine_handle<Promise> task) {
    executor().enqueue(task.promise(), this);
  }

 private:
  friend Self;

  HEADRACE_ASYNC Polled(WaitReason what, Site where) : Wait{what, where, &is_ready} {}
  HEADRACE_ASYNC static bool is_ready(Wait& wait) {
    return static_cast<Self&>(static_cast<Polled&>(wait)).poll();
  }
};

}  // namespace headrace::async::detail
