#include "llm/service.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace headrace::llm {

Service::Signal::Signal() : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Service::Signal::~Signal() { close(descriptor); }

Service::Service(Model& model, uint32_t most_rows, const Adapters& expected)
    : model_(model),
      engine_(model, {std::bind_front(&Service::hear, this), std::bind_front(&Service::has_news, this)},
              most_rows),
      status_{.pages = model.pages().free_pages(), .free_pages = model.pages().free_pages()} {
  engine_.load_all(expected);
  thread_ = std::thread(&Service::work, this);
}

Service::~Service() {
  post([this] { stops_ = true; });
  thread_.join();
}

RequestId Service::submit(Request request) {
  const RequestId id = ++submitted_;
  post([this, answer = Answer(model_, id, std::move(request))]() mutable {
    engine_.submit(std::move(answer));
  });
  return id;
}

void Service::cancel(RequestId id) {
  post([this, id] { engine_.cancel(id); });
}

void Service::allow(RequestId id, TokenMask mask) {
  post([this, id, mask = std::move(mask)]() mutable { engine_.allow(id, std::move(mask)); });
}

std::vector<Event> Service::take() {
  const std::scoped_lock lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(signal_.descriptor, &count);
  return std::exchange(events_, {});
}

Service::Status Service::status() const {
  const std::scoped_lock lock(mutex_);
  Status status = status_;
  if (latest_step_)
    status.seconds_stuck = std::chrono::duration<double>(Clock::now() - *latest_step_).count();
  return status;
}

void Service::post(std::function<void()> errand) {
  const std::scoped_lock lock(mutex_);
  errands_.push_back(std::move(errand));
  posted_.notify_one();
}

void Service::work() {
  for (bool is_busy = false; !stops_;) {
    std::unique_lock lock(mutex_);
    note_progress();
    latest_step_.reset();
    posted_.wait(lock, [&] { return is_busy || !errands_.empty(); });
    note_progress();
    const auto errands = std::exchange(errands_, {});
    lock.unlock();

    // Only this thread writes status_.failure.
    for (const auto& errand : errands) guarded(errand);
    if (status_.failure.empty() && !stops_) guarded([&] { is_busy = engine_.advance(); });
    if (status_.failure.empty()) continue;
    for (const RequestId id : engine_.drop_all(false)) hear({.id = id, .error = status_.failure});
    is_busy = false;
  }
}

void Service::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    const std::scoped_lock lock(mutex_);
    status_.failure = *error.what() != '\0' ? error.what() : "interrupted";
  }
}

void Service::hear(Event event) {
  const std::scoped_lock lock(mutex_);
  if (events_.empty()) eventfd_write(signal_.descriptor, 1);
  events_.push_back(std::move(event));
}

bool Service::has_news() {
  const std::scoped_lock lock(mutex_);
  note_progress();
  return !errands_.empty();
}

/// Needs the lock.
void Service::note_progress() {
  latest_step_ = Clock::now();
  status_.load = engine_.load();
  status_.free_pages = model_.pages().free_pages();
}

}  // namespace headrace::llm
