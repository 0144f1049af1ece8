// Channels and slots.
#include "support.h"

#include <numeric>
#include <vector>

namespace headrace::async {
namespace {

using Numbers = Channel<uint32_t, 3>;

struct Exchange {
  Numbers numbers;
  Counter senders_done;
};

/// Sends the numbers that are `first` modulo `senders`, in order, each after writing its mark.
HEADRACE_ASYNC Task<> send_share(Exchange* exchange, std::span<uint32_t> marks, uint32_t first,
                                 uint32_t senders) {
  for (uint32_t number = first; number < marks.size(); number += senders) {
    marks[number] = 1;
    co_await exchange->numbers.send(number);
  }
  exchange->senders_done.signal();
}

constexpr uint32_t kMaxSenders = 4;

/// Adds 1 to the mark of each number that comes in its sender's order.
HEADRACE_ASYNC Task<> receive_all(Exchange* exchange, std::span<uint32_t> marks, uint32_t senders) {
  uint32_t least[kMaxSenders] = {};
  while (const std::optional<uint32_t> number = co_await exchange->numbers.receive()) {
    if (*number >= least[*number % senders]) marks[*number] += 1;
    least[*number % senders] = *number + 1;
  }
}

HEADRACE_ASYNC Task<> pass_around(Exchange* exchange, std::span<uint32_t> marks, uint32_t senders,
                                  uint32_t receivers) {
  for (uint32_t i = 0; i < senders; ++i) spawn(send_share(exchange, marks, i, senders));
  for (uint32_t i = 0; i < receivers; ++i) spawn(receive_all(exchange, marks, senders));
  co_await exchange->senders_done.reaches(senders);
  exchange->numbers.close();
}

TEST(Channels, DeliverEachItemOnceAndInOrder) {
  EXPECT_TRUE(rc::check([] {
    Runtime runtime({.executors = *rc::gen::inRange(1U, kManyExecutors)});
    const std::span<uint32_t> marks = runtime.copy_in(std::vector<uint32_t>(*rc::gen::inRange(0, 200)));
    runtime.block_on<pass_around>(runtime.copy_in(std::vector<Exchange>(1)).data(), marks,
                                  *rc::gen::inRange(1U, kMaxSenders + 1), *rc::gen::inRange(1U, 4U));
    RC_ASSERT(std::ranges::count(runtime.copy_out(marks), 2) == std::ssize(marks));
  }));
}

HEADRACE_ASYNC Task<> give_up() { co_await yield(); }
HEADRACE_ASYNC Task<> take_one(Numbers& numbers) { co_await numbers.receive(); }

HEADRACE_ASYNC Task<> send_forever(Numbers& numbers) {
  for (uint32_t digit = 1;; ++digit) co_await numbers.send(digit);
}

/// The digits that are left in a channel after a receiver, and then a sender, have lost a race.
HEADRACE_ASYNC Task<uint32_t> leftovers() {
  Numbers numbers;
  co_await when_any(take_one(numbers), give_up());
  co_await when_any(send_forever(numbers), give_up());
  numbers.close();
  const bool is_sent = co_await numbers.send(9);
  uint32_t digits = is_sent ? 9 : 0;
  while (const std::optional<uint32_t> digit = co_await numbers.receive()) digits = 10 * digits + *digit;
  co_return digits;
}

TEST(Channels, AreBoundedAndSurviveCancellationAndClosing) {
  EXPECT_EQ(Runtime({.executors = 1}).block_on<leftovers>(), 123U);
}

HEADRACE_ASYNC Task<> hoard_slots() {
  const Slot first = co_await Slot::acquire();
  const Slot second = co_await Slot::acquire();
}

HEADRACE_ASYNC Task<> relay(Numbers& from, Numbers& to) {
  co_await from.receive();
  co_await to.send(0);
}

HEADRACE_ASYNC Task<> wait_for_each_other() {
  Numbers there, back, full;
  co_await when_all(relay(there, back), relay(back, there), send_forever(full), hoard_slots());
}

TEST(Stalls, EndInAReport) {
  Runtime runtime({.executors = 3, .slots = 1, .deadline = kShortDeadline});
  const std::string report = message_of([&] { runtime.block_on<wait_for_each_other>(); });
  EXPECT_THAT(report, HasSubstr("the tasks stalled"));
  EXPECT_THAT(report, HasSubstr("executor 0, exchange_test.cpp:"));
  EXPECT_THAT(report, HasSubstr("waited for an item from a channel (likewise 1 more)"));
  EXPECT_THAT(report, HasSubstr("waited for room in a channel"));
  EXPECT_THAT(report, HasSubstr("waited for a slot, of which an executor has 1"));
}

/// Doubles every `step`th tile. It takes a slot anew for each, so that more tasks than slots can share them.
HEADRACE_ASYNC Task<> double_tiles(std::span<uint32_t> data, uint32_t tile, uint32_t first, uint32_t step) {
  for (size_t at = size_t{first} * tile; at < data.size(); at += size_t{step} * tile) {
    const std::span<uint32_t> part = data.subspan(at, std::min<size_t>(tile, data.size() - at));
    Slot slot = co_await Slot::acquire();
    co_await slot.load(part);
    co_await for_each(part.size(), [words = slot.data<uint32_t>()](uint32_t i) { words[i] *= 2; });
    co_await slot.store(part);
  }
}

/// The second pass loads what the first has stored.
HEADRACE_ASYNC Task<> quadruple(std::span<uint32_t> data, uint32_t tile) {
  const uint32_t first = 3 * executor_index(), step = 3 * executor_count();
  for (uint32_t pass = 0; pass < 2; ++pass) {
    co_await when_all(double_tiles(data, tile, first, step), double_tiles(data, tile, first + 1, step),
                      double_tiles(data, tile, first + 2, step));
  }
}

TEST(Slots, CarryAStream) {
  EXPECT_TRUE(rc::check([] {
    Runtime runtime({.executors = *rc::gen::inRange(1U, kManyExecutors), .slots = *rc::gen::inRange(1U, 4U)});
    std::vector<uint32_t> numbers(4 * *rc::gen::inRange(0, 10'000));
    std::iota(numbers.begin(), numbers.end(), 1);
    const std::span<uint32_t> data = runtime.copy_in(numbers);
    runtime.block_on_each<quadruple>(data, 4 * *rc::gen::inRange(1U, 257U));
    for (uint32_t& number : numbers) number *= 4;
    RC_ASSERT(std::ranges::equal(runtime.copy_out(data), numbers));
  }));
}

HEADRACE_ASYNC Task<> fill(Slot& slot, std::span<uint32_t> from) { co_await slot.load(from); }
HEADRACE_ASYNC Task<> do_nothing() { co_return; }

/// Starts a load of `first`, which is either cancelled or still under way when `second` is loaded.
HEADRACE_ASYNC Task<uint32_t> reload(std::span<uint32_t> first, std::span<uint32_t> second, bool cancels) {
  Slot slot = co_await Slot::acquire();
  if (cancels) co_await when_any(fill(slot, first), do_nothing());
  co_await when_all(cancels ? do_nothing() : fill(slot, first), fill(slot, second));
  co_return *slot.data<uint32_t>();
}

TEST(Slots, TakeOnlySoundCopies) {
  Runtime runtime({.executors = 1, .slots = 1, .slot_bytes = 128});
  const std::span<uint32_t> ones = runtime.copy_in(std::vector<uint32_t>(32, 1));
  const std::span<uint32_t> twos = runtime.copy_in(std::vector<uint32_t>(64, 2));
  const auto refusal = [&](std::span<uint32_t> second, bool cancels) {
    return message_of([&] { runtime.block_on<reload>(ones, second, cancels); });
  };
  EXPECT_THAT(refusal(twos, true), HasSubstr("a copy of 256 bytes"));
  EXPECT_THAT(refusal(twos.first(3), true), HasSubstr("a copy of 12 bytes"));
  EXPECT_THAT(refusal(twos.subspan(1, 4), true), HasSubstr("from 4 past a multiple of 16"));
  EXPECT_THAT(refusal(twos.first(4), false), HasSubstr("another task is copying to or from its slot"));
  EXPECT_EQ(runtime.block_on<reload>(ones, twos.first(4), true), 2U);
}

}  // namespace
}  // namespace headrace::async
