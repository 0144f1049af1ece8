#include "llm/service.h"

#include <poll.h>

#include "llm/checkpoints.h"
#include "runtime/cpu/device.h"

namespace headrace::llm {
namespace {

/// Takes events until `count` requests have had their last.
std::map<RequestId, Event> last_events(Service& service, size_t count) {
  std::map<RequestId, Event> last;
  for (pollfd wanted{service.descriptor(), POLLIN}; last.size() < count && poll(&wanted, 1, 60'000) == 1;) {
    for (const Event& event : service.take()) {
      if (event.is_last()) last[event.id] = event;
    }
  }
  return last;
}

TEST(Service, AfterADeviceErrorEveryRequestFails) {
  std::atomic<bool> is_broken = false;
  const auto device = open_cpu_device(1);
  // The engine calls this where it waits for the device.
  const auto wait = [&] { return is_broken ? throw DeviceError("the card fell off the bus") : false; };
  Model model(*device, TestCheckpoint(config_of("llama_long")).path(), {.interrupted = wait});
  Service service(model, 1);
  const Request request{{1, 2, 3}, {.max_tokens = 5}};
  const RequestId healthy = service.submit(request);
  EXPECT_EQ(last_events(service, 1).at(healthy).finish, FinishReason::kLength);
  EXPECT_EQ(service.status().failure, "");

  is_broken = true;
  for (int round = 0; round < 2; ++round) {
    const std::array ids{service.submit(request), service.submit(request)};
    const auto last = last_events(service, ids.size());
    for (const RequestId id : ids) EXPECT_EQ(last.at(id).error, "the card fell off the bus");
    EXPECT_EQ(service.status().failure, "the card fell off the bus");
    is_broken = false;
  }
}

}  // namespace
}  // namespace headrace::llm
