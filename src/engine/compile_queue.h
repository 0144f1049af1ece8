// Compiles programs on several threads, while the thread that wants them goes on.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <mutex>

#include "isa/program.h"

namespace headrace::llm {

/// Work starts in the order in which it came. There are threads only while there is work. One thread at a
/// time may use a queue and its tickets.
class CompileQueue {
  struct Job;

 public:
  /// It must call `check_interrupt` often, which throws once the program is no longer wanted.
  using Work = std::function<Program(const std::function<void()>& check_interrupt)>;

  /// Destroying it cancels the work.
  class Ticket {
   public:
    Ticket(Ticket&&) = default;
    Ticket& operator=(Ticket&&) = delete;
    ~Ticket();

    bool is_ready() const;
    /// What the work returned or threw. Call it once.
    Program take() { return result_.get(); }

   private:
    friend CompileQueue;
    explicit Ticket(Work work);

    std::shared_ptr<Job> job_;
    std::future<Program> result_;
  };

  explicit CompileQueue(uint32_t threads) : most_threads_(threads) {}

  Ticket start(Work work);
  /// Starts the work at once if it is still queued, and returns when it is ready. Meanwhile it calls `poll`,
  /// which may throw.
  void await(const Ticket& ticket, const std::function<void()>& poll);

 private:
  struct Job {
    std::atomic<bool> is_cancelled = false;
    std::packaged_task<Program()> task;
  };

  void add_thread(std::function<void()> body);
  void work();

  uint32_t most_threads_;
  std::mutex mutex_;  // for the next two
  std::deque<std::shared_ptr<Job>> queued_;
  uint32_t working_ = 0;
  std::list<std::future<void>> threads_;  // last, since destroying them waits for them
};

}  // namespace headrace::llm
