// The tasks that an executor has spawned and nobody has started. It takes the newest, and thieves the oldest.
//
// Both ends are in one word, so taking a task needs no fence, and the 32 lanes of a thief look at 32 deques
// with one cache line. Whoever moves an end has claimed a cell, and empties it afterwards. A cell is filled
// only when it is empty, so a claim is good however long ago its thief read the word.
#pragma once

#include <cstdint>

#include "headrace/async/detail/platform.h"

namespace headrace::async::detail {

class Deque {
 public:
  /// False if it is full.
  HEADRACE_ASYNC bool push(const Plan& plan, uint32_t self, Frame& frame) {
    const Atomic<Frame*> cell = cell_of(plan, self, end_);
    if (cell.load(kRelaxed) != nullptr) return false;
    cell.store(&frame, kRelaxed);
    ends_of(plan, self).fetch_add(kOneTask, kRelease);  // to steal()
    end_ += 1;
    at_most_ += 1;
    return true;
  }

  HEADRACE_ASYNC Frame* pop(const Plan& plan, uint32_t self) {
    if (at_most_ == 0) return nullptr;
    const Atomic<uint32_t> ends = ends_of(plan, self);
    const int32_t size = size_of(ends.fetch_sub(kOneTask, kRelaxed));
    if (size == 0) {
      ends.fetch_add(kOneTask, kRelaxed);
      at_most_ = 0;
      return nullptr;
    }
    at_most_ = size - 1;
    return cell_of(plan, self, --end_).exchange(nullptr, kRelaxed);
  }

  /// For all lanes, which look at the deques from `first` on. Only lane 0 gets the task, if there is one.
  HEADRACE_ASYNC static Frame* steal(const Plan& plan, uint32_t first) {
    const uint32_t own_victim = (first + lane()) % plan.executors;
    const uint32_t own_ends = ends_of(plan, own_victim).load(kRelaxed);
    const uint32_t finder = lanes_before_first(size_of(own_ends) > 0);
    if (finder == kLanes) return nullptr;
    const uint32_t victim = from_lane(finder, own_victim);
    uint32_t ends = from_lane(finder, own_ends);
    if (lane() != 0) return nullptr;

    const uint32_t oldest = ends % kOneTask;
    const uint32_t after = ends - kOneTask - oldest + (oldest + 1) % kDequeCells;
    if (!ends_of(plan, victim).compare_exchange_strong(ends, after, kAcquire, kRelaxed)) return nullptr;
    return cell_of(plan, victim, oldest).exchange(nullptr, kRelaxed);
  }

 private:
  /// The word's upper half is the size, which pop() takes to -1 for a moment. The lower is the oldest's cell.
  static constexpr uint32_t kOneTask = 1 << 16;
  HEADRACE_ASYNC static int32_t size_of(uint32_t ends) { return static_cast<int32_t>(ends) >> 16; }

  HEADRACE_ASYNC static Atomic<uint32_t> ends_of(const Plan& plan, uint32_t owner) {
    return Atomic<uint32_t>(plan.deque_ends[owner]);
  }

  HEADRACE_ASYNC static Atomic<Frame*> cell_of(const Plan& plan, uint32_t owner, uint32_t position) {
    return Atomic<Frame*>(plan.deque_cells[owner * kDequeCells + position % kDequeCells]);
  }

  uint32_t end_ = 0;      // past the newest
  uint32_t at_most_ = 0;  // a bound on the size, which saves a trip to L2 when it is zero
};

}  // namespace headrace::async::detail
