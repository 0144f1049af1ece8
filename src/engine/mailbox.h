// Where a service's thread leaves events for another thread.
#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "engine/request.h"

namespace headrace::llm {

class Mailbox {
 public:
  Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  void put(Event event);
  /// All that have come, in order. If none has, it waits for at most `patience`.
  std::vector<Event> take(std::chrono::milliseconds patience = {});

  /// For an event loop: it is readable while there are events to take.
  int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
  std::mutex mutex_;
  std::vector<Event> events_;
};

}  // namespace headrace::llm
