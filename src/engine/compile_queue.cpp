#include "engine/compile_queue.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "headrace/llm.h"

namespace headrace::llm {
namespace {

constexpr std::chrono::milliseconds kAwaitInterval{10};

bool has_ended(const auto& future, std::chrono::milliseconds patience = {}) {
  return future.wait_for(patience) == std::future_status::ready;
}

}  // namespace

CompileQueue::Ticket::Ticket(Work work) : job_(std::make_shared<Job>()) {
  job_->task = std::packaged_task<Program()>([work = std::move(work), job = job_.get()] {
    const std::function<void()> check_interrupt = [job] {
      if (job->is_cancelled) throw Interrupted("");
    };
    check_interrupt();
    return work(check_interrupt);
  });
  result_ = job_->task.get_future();
}

CompileQueue::Ticket::~Ticket() {
  if (job_) job_->is_cancelled = true;
}

bool CompileQueue::Ticket::is_ready() const { return has_ended(result_); }

CompileQueue::Ticket CompileQueue::start(Work work) {
  Ticket ticket(std::move(work));
  const std::scoped_lock lock(mutex_);
  queued_.push_back(ticket.job_);
  if (working_ < most_threads_) {
    add_thread([this] { this->work(); });
    working_ += 1;
  }
  return ticket;
}

void CompileQueue::await(const Ticket& ticket, const std::function<void()>& poll) {
  for (poll(); !has_ended(ticket.result_, kAwaitInterval); poll()) {
    const std::scoped_lock lock(mutex_);
    const auto queued = std::ranges::find(queued_, ticket.job_);
    if (queued == queued_.end()) continue;
    add_thread([job = ticket.job_] { job->task(); });
    queued_.erase(queued);
  }
}

void CompileQueue::add_thread(std::function<void()> body) {
  threads_.remove_if([](const std::future<void>& thread) { return has_ended(thread); });
  threads_.push_back(std::async(std::launch::async, std::move(body)));
}

void CompileQueue::work() {
  std::unique_lock lock(mutex_);
  while (!queued_.empty()) {
    const std::shared_ptr<Job> job = std::move(queued_.front());
    queued_.pop_front();
    lock.unlock();
    job->task();
    lock.lock();
  }
  working_ -= 1;
}

}  // namespace headrace::llm
