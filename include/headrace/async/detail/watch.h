// How a run ends: when its last task does, at its deadline, or on a fault. The first reason stands.
#pragma once

#include <cstdint>

#include "headrace/async/detail/frame.h"

namespace headrace::async::detail {

class Watch {
 public:
  HEADRACE_ASYNC Watch(const Plan& plan, uint32_t self)
      : status_(*plan.status), deadline_ns_(now_ns() + plan.deadline_ns), roots_(plan.roots), self_(self) {}

  /// An executor keeps its finished tasks as credit against those that it spawns, and settles up when it is
  /// idle. The balance is so never too low, and a busy executor seldom touches it.
  HEADRACE_ASYNC void count_finished() { credit_ += 1; }

  HEADRACE_ASYNC void count_spawned() {
    if (credit_ == 0) {
      Atomic<uint32_t>(status_.balance).fetch_add(1, kRelaxed);
    } else {
      credit_ -= 1;
    }
  }

  HEADRACE_ASYNC void settle_up() {
    if (credit_ == 0) return;
    const uint32_t credit = std::exchange(credit_, 0);
    if (roots_ + Atomic<uint32_t>(status_.balance).fetch_sub(credit, kRelaxed) == credit) end(Ending::kDone);
  }

  HEADRACE_ASYNC Ending ending() const { return Atomic<Ending>(status_.ending).load(kRelaxed); }

  HEADRACE_ASYNC bool has_ended() {
    if (now_ns() > deadline_ns_) end(Ending::kDeadline);
    return ending() != Ending::kRunning;
  }

  /// Says whether this was the first reason.
  HEADRACE_ASYNC bool end(Ending reason) {
    Ending running = Ending::kRunning;
    return Atomic<Ending>(status_.ending).compare_exchange_strong(running, reason, kRelaxed);
  }

  [[gnu::noinline]] HEADRACE_ASYNC void fault(Ending reason, Site site, uint32_t seen, uint32_t wanted) {
    if (end(reason)) write(status_.fault, {.site = site, .seen = seen, .wanted = wanted});
  }

  [[gnu::noinline]] HEADRACE_ASYNC void report(const Wait& wait) {
    const uint32_t rank = Atomic<uint32_t>(status_.waiting).fetch_add(1, kRelaxed);
    if (rank < Status::kRecords) write(status_.records[rank], wait);
  }

 private:
  /// The host cannot read the device's strings, so the record gets a copy of the file's name.
  HEADRACE_ASYNC void write(Record& record, const Wait& wait) const {
    record.reason = wait.reason;
    record.executor = self_;
    record.seen = wait.seen;
    record.wanted = wait.wanted;
    record.line = wait.site.line();
    if (record.line == 0) return;
    uint32_t length = 0;
    for (const char* letter = wait.site.file_name(); *letter != 0; ++letter) {
      if (*letter == '/') {
        length = 0;
      } else if (length + 1 < sizeof record.file) {
        record.file[length++] = *letter;
      }
    }
    record.file[length] = 0;
  }

  Status& status_;
  uint64_t deadline_ns_;
  uint32_t roots_, self_;
  uint32_t credit_ = 0;
};

}  // namespace headrace::async::detail
