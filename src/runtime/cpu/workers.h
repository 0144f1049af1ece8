// A device's threads.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace::cpu {

/// One thread runs jobs in order, as a GPU's stream does, and a job may spread over all threads.
/// With no job left, every thread sleeps.
class Workers {
 public:
  /// Throws InputError if the system has no room for that many threads.
  explicit Workers(uint32_t threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  uint32_t size() const { return size_; }

  /// Whether this is a copy in a forked process, which has none of the threads. Any call for work then throws
  /// InputError, and the destructor would never return.
  bool is_inherited() const { return getpid() != process_; }
  void require_threads() const;

  void post(std::function<void()> job);
  bool is_idle() const;
  /// Waits for the posted jobs to end.
  void drain() const;

  /// Calls `part(thread)` once for each thread, and returns when all calls have. Only a job may call it,
  /// or the host once it has drained them.
  void parallel_for(const std::function<void(uint32_t)>& part);

 private:
  void run_jobs();
  void run_parts(uint32_t thread);
  void stop();

  uint32_t size_;
  pid_t process_ = getpid();
  mutable std::mutex mutex_;
  mutable std::condition_variable posted_, drained_, offered_;
  std::deque<std::function<void()>> jobs_;  // the front one stays until it has ended
  bool stopping_ = false;

  const std::function<void(uint32_t)>* part_ = nullptr;  // published by `round_`
  std::atomic<uint64_t> round_ = 0;
  std::atomic<uint32_t> busy_helpers_ = 0;

  std::vector<std::thread> threads_;
};

}  // namespace headrace::cpu
