#include "engine/service.h"

#include "runtime/cpu/device.h"
#include "support/checkpoints.h"

namespace headrace::llm {
namespace {

constexpr std::chrono::minutes kPatience{1};

struct Client {
  RequestId submit(const Request& request) const {
    const RequestState state = service.check(request);
    service.submit({state}, mailbox);
    return state.id();
  }

  /// Takes events until a request has had its last.
  Event last_event() const {
    for (;;) {
      const std::vector<Event> events = mailbox->take(kPatience);
      if (events.at(events.size() - 1).is_last()) return events.back();
    }
  }

  Service& service;
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
};

TEST(Service, ADeviceErrorEndsEveryRequestAndLaterOnesTryAgain) {
  std::atomic<bool> is_broken = false;
  const auto device = open_cpu_device(1);
  // The engine calls this where it waits for the device.
  const auto wait = [&] { return is_broken ? throw DeviceError("the card fell off the bus") : false; };
  Model model(*device, TestCheckpoint(config_of("llama_long")).path(), {.interrupted = wait});
  Service service(model, 1);
  const Request request{{1, 2, 3}, model.resolve({.max_tokens = 5})};
  const Client first{service}, second{service};
  first.submit(request);
  EXPECT_EQ(first.last_event().finish, FinishReason::kLength);
  EXPECT_EQ(service.status().failure, "");

  is_broken = true;
  for (const Client& client : {first, second}) client.submit(request);
  for (const Client& client : {first, second})
    EXPECT_EQ(client.last_event().error, "the card fell off the bus");
  EXPECT_EQ(service.status().failure, "the card fell off the bus");

  is_broken = false;
  first.submit(request);
  EXPECT_EQ(first.last_event().finish, FinishReason::kLength);
}

TEST(Service, AnInterruptionEndsOneRequestAndLeavesAnotherAllItsTokens) {
  const auto device = open_cpu_device(1);
  std::atomic<Service*> running = nullptr;
  Model model(*device, TestCheckpoint(config_of("llama_long")).path(),
              {.interrupted = [&] { return running != nullptr && running.load()->is_interrupted(); }});
  Service service(model, 2);
  running = &service;
  const Client client{service};
  const Client unread{service};
  const RequestId doomed = unread.submit({{1, 2, 3}, model.resolve({.ignore_eos = true}), {}, TokenMask{1}});
  const RequestId other = client.submit({{4, 5}, model.resolve({.max_tokens = 300, .ignore_eos = true})});
  size_t tokens = 0;
  while (tokens < 300) {
    const std::vector<Event> events = client.mailbox->take(kPatience);
    ASSERT_FALSE(events.empty());
    for (const Event& event : events) {
      ASSERT_EQ(event.id, other);
      EXPECT_EQ(event.is_last(), ++tokens == 300);
      if (tokens % 50 == 1) service.interrupt({doomed});
    }
  }
  service.interrupt({});
  service.interrupt({});  // after which the status is of an iteration that began with both gone
  EXPECT_EQ(service.status().load.running + service.status().load.waiting, 0);
}

}  // namespace
}  // namespace headrace::llm
