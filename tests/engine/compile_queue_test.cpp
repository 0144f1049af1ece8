#include "engine/compile_queue.h"

#include <latch>
#include <thread>

#include "headrace/llm.h"
#include "support/checkpoints.h"

namespace headrace::llm {
namespace {

Program until_cancelled(const std::function<void()>& check_interrupt) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) check_interrupt();
}

TEST(CompileQueue, WorksOnSeveralThreadsAndPollsOnTheCallers) {
  CompileQueue queue(3);
  std::latch all_started(3);
  std::list<CompileQueue::Ticket> tickets;
  for (uint32_t slots = 1; slots <= 3; ++slots) {
    tickets.push_back(queue.start([&, slots](const auto&) {
      all_started.arrive_and_wait();
      return Program{.slots = slots};
    }));
  }
  for (uint32_t slots = 1; CompileQueue::Ticket& ticket : tickets) {
    queue.await(ticket,
                [caller = std::this_thread::get_id()] { EXPECT_EQ(std::this_thread::get_id(), caller); });
    EXPECT_EQ(ticket.take().slots, slots++);
  }
}

TEST(CompileQueue, WhatIsAwaitedOvertakesTheRestAndKeepsItsError) {
  CompileQueue queue(1);
  const CompileQueue::Ticket endless = queue.start(until_cancelled);
  CompileQueue::Ticket failing = queue.start([](const auto&) -> Program { throw InputError("no good"); });
  queue.await(failing, [] {});
  EXPECT_THAT([&] { failing.take(); }, is_refused("no good"));
  EXPECT_THROW(queue.await(endless, [] { throw Interrupted(""); }), Interrupted);
  EXPECT_FALSE(endless.is_ready());
}

}  // namespace
}  // namespace headrace::llm
