#pragma once

#include <cstddef>
#include <thread>
#include <vector>

#include "headrace/async/detail/backend.h"

namespace headrace::async::detail {

/// A thread for each executor of one run. The destructor waits for them.
class ExecutorThreads {
 public:
  ExecutorThreads(const Plan& plan, Entry entry);

 private:
  struct alignas(128) Line {
    std::byte bytes[128];
  };

  std::vector<Line> slots_;
  std::vector<std::jthread> threads_;
};

/// Ends a run from outside, unless it has ended.
void abandon(const Plan& plan);

}  // namespace headrace::async::detail
