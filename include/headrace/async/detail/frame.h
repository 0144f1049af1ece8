// A suspended task as its executor sees it, and the queue in which it takes turns.
#pragma once

#include <cstdint>
#include <source_location>
#include <utility>

#include "headrace/async/detail/platform.h"

namespace headrace::async::detail {

using Site = std::source_location;

/// A condition that the executor polls. Copies and counters can wake nobody, so nothing has a waker.
struct Wait {
  WaitReason reason;
  Site site;
  bool (*is_over)(Wait&) = nullptr;  // null if the task only waits for its turn
  uint32_t seen = 0, wanted = 0;     // for the report
};

/// The part of a promise that does not depend on its result.
struct Frame {
  std::coroutine_handle<> handle;
  Frame* parent = nullptr;  // which awaits this one; none if it was spawned
  Frame* callee = nullptr;  // which this one awaits alone, and owns
  Frame* next = nullptr;    // in the queue
  Wait* wait = nullptr;     // while it is in the queue, unless it has yet to start
  uint32_t pending = 0;     // children that must finish before it goes on
  bool is_queued = false;
};

class FrameQueue {
 public:
  HEADRACE_ASYNC uint32_t size() const { return size_; }

  HEADRACE_ASYNC void push(Frame& frame) {
    frame.is_queued = true;
    (size_++ == 0 ? first_ : last_->next) = &frame;
    last_ = &frame;
  }

  HEADRACE_ASYNC Frame& pop() {
    Frame& frame = *first_;
    frame.is_queued = false;
    first_ = frame.next;
    size_ -= 1;
    return frame;
  }

  /// The others keep their order.
  HEADRACE_ASYNC void remove(const Frame& unwanted) {
    for (uint32_t left = size_; left > 0; --left) {
      if (Frame& frame = pop(); &frame != &unwanted) push(frame);
    }
  }

 private:
  Frame* first_ = nullptr;
  Frame* last_ = nullptr;
  uint32_t size_ = 0;
};

}  // namespace headrace::async::detail
