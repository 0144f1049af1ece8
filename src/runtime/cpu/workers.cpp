#include "runtime/cpu/workers.h"

#include <system_error>
#include <utility>

#include "isa/require.h"
#include "runtime/cpu/backoff.h"

namespace headrace::cpu {

Workers::Workers(uint32_t threads) : size_(threads) {
  require(threads > 0, "the cpu device needs at least one thread");
  try {
    threads_.emplace_back([this] { run_jobs(); });
    for (uint32_t thread = 1; thread < threads; ++thread)
      threads_.emplace_back([=, this] { run_parts(thread); });
  } catch (const std::system_error& error) {
    stop();
    refuse("cannot start {} threads: {}", threads, error.what());
  }
}

Workers::~Workers() {
  drain();
  stop();
}

void Workers::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  offered_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::require_threads() const {
  require(!is_inherited(),
          "the device was opened before this process was forked, and its threads stayed behind; expected the "
          "model or program to be made after the fork, or processes to be started with `spawn`");
}

void Workers::post(std::function<void()> job) {
  require_threads();
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  posted_.notify_one();
}

bool Workers::is_idle() const {
  require_threads();
  const std::scoped_lock lock(mutex_);
  return jobs_.empty();
}

void Workers::drain() const {
  require_threads();
  std::unique_lock lock(mutex_);
  drained_.wait(lock, [this] { return jobs_.empty(); });
}

void Workers::parallel_for(const std::function<void(uint32_t)>& part) {
  {
    const std::scoped_lock lock(mutex_);
    part_ = &part;
    busy_helpers_ = size_ - 1;
    ++round_;
  }
  offered_.notify_all();
  part(0);
  for (Backoff backoff; busy_helpers_ > 0;) backoff.pause();
}

void Workers::run_jobs() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::function<void()>& job = jobs_.front();
    lock.unlock();
    job();
    lock.lock();
    jobs_.pop_front();
    if (jobs_.empty()) drained_.notify_all();
  }
}

void Workers::run_parts(uint32_t thread) {
  for (uint64_t done = 0;; ++done) {
    // Launches usually follow each other closely, and waking up takes longer than the gap.
    for (Backoff backoff; round_ == done && backoff.is_awake();) backoff.pause();
    if (round_ == done) {
      std::unique_lock lock(mutex_);
      offered_.wait(lock, [&] { return stopping_ || round_ != done; });
      if (stopping_) return;
    }
    (*part_)(thread);
    --busy_helpers_;
  }
}

}  // namespace headrace::cpu
