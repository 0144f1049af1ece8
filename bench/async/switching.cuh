// What a suspension costs, on an executor that has the card to itself.
#pragma once

#include "measure.cuh"

namespace headrace::bench {

constexpr uint32_t kRepeats = 2000;

struct Cycles {
  int64_t local_yield, yield, yield_among_four, call, lanes, spawn, item;
};

template <class Coroutine = Task<>>
HEADRACE_ASYNC Coroutine keep_yielding() {
  for (uint32_t i = 0; i < kRepeats; ++i) co_await yield();
}

[[gnu::noinline]] HEADRACE_ASYNC inline Task<> do_nothing() { co_return; }

HEADRACE_ASYNC inline Task<Cycles> time_switches() {
  int64_t began = clock64();
  const auto lap = [&] {
    const int64_t now = clock64();
    return (now - std::exchange(began, now)) / kRepeats;
  };
  Cycles cycles{};
  co_await keep_yielding<LocalTask<>>();
  cycles.local_yield = lap();
  co_await keep_yielding();
  cycles.yield = lap();
  co_await when_all(keep_yielding(), keep_yielding(), keep_yielding(), keep_yielding());
  cycles.yield_among_four = lap() / 4;
  for (uint32_t i = 0; i < kRepeats; ++i) co_await do_nothing();
  cycles.call = lap();
  for (uint32_t i = 0; i < kRepeats; ++i) co_await for_each(0, [](uint32_t /*i*/) {});
  cycles.lanes = lap();
  for (uint32_t i = 0; i < kRepeats; ++i) {
    spawn(do_nothing());
    co_await yield();
  }
  cycles.spawn = lap() - cycles.yield;
  Channel<uint32_t, 1> channel;
  for (uint32_t i = 0; i < kRepeats; ++i) {
    co_await channel.send(i);
    co_await channel.receive();
  }
  cycles.item = lap();
  co_return cycles;
}

inline void compare_switches() {
  Runtime runtime({.executors = 1});
  Cycles cycles{};
  median_ms([&] { cycles = runtime.block_on<time_switches>(); });
  fmt::print(
      "cycles: suspend and resume {} ({} among four tasks, {} with a local frame), await a task {}, for_each "
      "{}, spawn and run {}, "
      "send and receive {}\n",
      cycles.yield, cycles.yield_among_four, cycles.local_yield, cycles.call, cycles.lanes, cycles.spawn,
      cycles.item);
  Runtime whole;
  fmt::print("an empty block_on takes {:.0f} us\n", 1e3 * median_ms([&] { whole.block_on<do_nothing>(); }));
}

}  // namespace headrace::bench
