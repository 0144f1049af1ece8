#include "engine/mailbox.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace headrace::llm {

Mailbox::Mailbox() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Mailbox::~Mailbox() { close(descriptor_); }

void Mailbox::put(Event event) {
  const std::scoped_lock lock(mutex_);
  if (events_.empty()) eventfd_write(descriptor_, 1);
  events_.push_back(std::move(event));
}

std::vector<Event> Mailbox::take(std::chrono::milliseconds patience) {
  pollfd readable{.fd = descriptor_, .events = POLLIN};
  if (patience.count() > 0) poll(&readable, 1, static_cast<int>(patience.count()));
  const std::scoped_lock lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(descriptor_, &count);
  return std::exchange(events_, {});
}

}  // namespace headrace::llm
