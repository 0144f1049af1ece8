#pragma once

#include <cstdint>

#include "headrace/async/detail/executor.h"

namespace headrace::async {

/// A count that only grows, for tasks on any executors. A µop program's dependencies are counters too.
class Counter {
 public:
  /// Whoever sees the new count, be it a task or a load µop, also sees what this task wrote before.
  HEADRACE_ASYNC void signal(uint32_t times = 1) {
    detail::fence_for_copies();  // which a load unit has only for tensors that its own program stores to
    word().fetch_add(times, detail::kRelease);
  }

  /// Awaiting it waits until the count is at least `target`. Both wrap, and must be less than 2^31 apart.
  HEADRACE_ASYNC auto reaches(uint32_t target, detail::Site site = detail::Site::current()) {
    return Reaching(*this, target, site);
  }

 private:
  class Reaching : public detail::Polled<Reaching> {
   public:
    HEADRACE_ASYNC Reaching(Counter& counter, uint32_t target, detail::Site where)
        : Polled(detail::WaitReason::kCounter, where), counter_(counter) {
      wanted = target;
    }

    HEADRACE_ASYNC bool poll() {
      seen = static_cast<uint32_t>(counter_.word().load(detail::kRelaxed));
      return static_cast<int32_t>(seen - wanted) >= 0;
    }

    /// Only now, since an acquire empties the L1 cache for the whole SM.
    HEADRACE_ASYNC void await_resume() const { static_cast<void>(counter_.word().load(detail::kAcquire)); }

   private:
    Counter& counter_;
  };

  HEADRACE_ASYNC detail::Atomic<detail::Count> word() { return detail::Atomic<detail::Count>(count_); }

  detail::Count count_ = 0;
};

}  // namespace headrace::async
