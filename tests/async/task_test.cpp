// Awaiting, spawning and stealing, and the arena behind them.
#include "support.h"

#include <vector>

namespace headrace::async {
namespace {

constexpr uint64_t kSmallArena = uint64_t{64} * 1024;

HEADRACE_ASYNC Task<uint32_t> sum_up_to(uint32_t last) {
  if (last == 0) co_return 0;
  co_return last + co_await sum_up_to(last - 1);
}

TEST(Tasks, NestDeeperThanAnyStack) {
  EXPECT_EQ(Runtime({.executors = 1}).block_on<sum_up_to>(20'000U), 20'000U * 20'001 / 2);
}

TEST(Tasks, ReportAnExhaustedArenaAndRunAgain) {
  Runtime runtime({.executors = 2, .arena_bytes = kSmallArena});
  EXPECT_THAT(message_of([&] { runtime.block_on<sum_up_to>(20'000U); }),
              HasSubstr("the arena of 65536 bytes is exhausted"));
  EXPECT_EQ(runtime.block_on<sum_up_to>(10U), 55U);
}

/// Two branches, so that frames come and go out of order, and most find the pocket full.
HEADRACE_ASYNC LocalTask<uint32_t> count_leaves(uint32_t depth) {
  if (depth == 0) co_return 1;
  co_await yield();
  const auto [left, right] = co_await when_all(count_leaves(depth - 1), count_leaves(depth / 2));
  co_return left + right;
}

HEADRACE_ASYNC LocalTask<> sign(Counter& signatures) {
  signatures.signal();
  co_return;
}

HEADRACE_ASYNC Task<uint32_t> use_local_frames(uint32_t depth, uint32_t spawns) {
  Counter signatures;
  for (uint32_t i = 0; i < spawns; ++i) spawn(sign(signatures));
  const uint32_t leaves = co_await count_leaves(depth);
  co_await signatures.reaches(spawns);
  co_return leaves;
}

TEST(LocalTasks, OverflowIntoTheArenaAndCanBeSpawned) {
  Runtime runtime({.executors = kManyExecutors});
  std::vector<uint32_t> leaves{1};
  for (uint32_t depth = 1; depth < 20; ++depth) {
    leaves.push_back(leaves[depth - 1] + leaves[depth / 2]);
    EXPECT_EQ(runtime.block_on<use_local_frames>(depth, 20 - depth), leaves[depth]);
  }
}

HEADRACE_ASYNC Task<uint32_t> call_many_local(uint32_t calls) {
  uint32_t sum = 0;
  for (uint32_t i = 0; i < calls; ++i) sum += co_await count_leaves(0);
  co_return sum;
}

TEST(LocalTasks, TakeNothingFromTheArena) {
  // It has room for the root and the task that keeps its result, and no more.
  EXPECT_EQ(Runtime({.executors = 1, .arena_bytes = 512}).block_on<call_many_local>(1000U), 1000U);
}

/// Counts the living.
class Guard {
 public:
  HEADRACE_ASYNC explicit Guard(int& alive) : alive_(++alive) {}
  Guard(const Guard&) = delete;
  HEADRACE_ASYNC ~Guard() { --alive_; }

 private:
  int& alive_;
};

/// Yields `turns` times, from `depth` awaits down.
HEADRACE_ASYNC Task<uint32_t> dawdle(uint32_t depth, uint32_t turns, int& alive) {
  const Guard guard(alive);
  if (depth > 0) co_return co_await dawdle(depth - 1, turns, alive);
  for (uint32_t turn = 0; turn < turns; ++turn) co_await yield();
  co_return turns;
}

struct Race {
  Winner<uint32_t> winner;
  uint32_t sum;
  int alive;
};

HEADRACE_ASYNC Task<Race> race(uint32_t depth, uint32_t a, uint32_t b, uint32_t c) {
  int alive = 0;
  // The second task outlasts the race, so losers that were left running would show.
  const auto [winner, last] = co_await when_all(
      when_any(dawdle(depth, a, alive), dawdle(0, b, alive), dawdle(depth, c, alive)), dawdle(1, 30, alive));
  co_return Race{winner, winner.value + last, alive};
}

TEST(When, AnyGivesTheFirstAndDestroysTheRest) {
  Runtime runtime({.executors = 1});
  EXPECT_TRUE(rc::check([&] {
    const auto turns = *rc::gen::container<std::vector<uint32_t>>(3, rc::gen::inRange(0U, 60U));
    const Race result = runtime.block_on<race>(*rc::gen::inRange(0U, 500U), turns[0], turns[1], turns[2]);
    const auto least = std::ranges::min_element(turns);
    RC_ASSERT(result.winner.index == least - turns.begin());
    RC_ASSERT(result.sum == *least + 30);
    RC_ASSERT(result.alive == 0);
  }));
}

HEADRACE_ASYNC Task<> arrive(Counter& arrivals) {
  arrivals.signal();
  co_return;
}

HEADRACE_ASYNC Task<> wait_for(Counter& counter, uint32_t target) { co_await counter.reaches(target); }

HEADRACE_ASYNC Task<> spawn_in_waves(uint32_t waves, uint32_t tasks) {
  Counter arrivals;
  for (uint32_t wave = 1; wave <= waves; ++wave) {
    for (uint32_t task = 0; task < tasks; ++task) spawn(arrive(arrivals));
    // A race that is lost from within another, whose frames must come back too.
    int alive = 0;
    co_await when_any(when_all(wait_for(arrivals, wave * tasks), dawdle(0, 0, alive)),
                      when_all(wait_for(arrivals, wave * tasks + 1), dawdle(2, 0, alive)));
  }
}

TEST(Arena, GetsBackStolenAndCancelledFrames) {
  EXPECT_NO_THROW(Runtime({.executors = 4, .arena_bytes = kSmallArena}).block_on<spawn_in_waves>(300U, 20U));
}

TEST(Spawn, KeepsWhatItsDequeHasNoRoomFor) {
  EXPECT_NO_THROW(Runtime({.executors = 1}).block_on<spawn_in_waves>(2U, 1000U));
}

/// Holds on to its executor until all have arrived, so each task must have one of its own.
HEADRACE_ASYNC Task<> occupy(uint32_t task, std::span<uint32_t> places, Counter* arrivals) {
  for (uint32_t child = 2 * task + 1; child <= 2 * task + 2 && child < places.size(); ++child)
    spawn(occupy(child, places, arrivals));
  places[task] = executor_index();
  arrivals->signal();
  const uint64_t deadline = detail::now_ns() + 3'000'000'000;
  while (!arrivals->reaches(executor_count()).poll() && detail::now_ns() < deadline) detail::nap();
  co_return;
}

TEST(Spawn, ReachesEveryExecutor) {
  Runtime runtime({.executors = kManyExecutors});
  const std::span<uint32_t> places = runtime.copy_in(std::vector<uint32_t>(kManyExecutors));
  runtime.block_on<occupy>(0U, places, runtime.copy_in(std::vector<Counter>(1)).data());
  std::vector<uint32_t> found = runtime.copy_out(places);
  std::ranges::sort(found);
  EXPECT_EQ(std::ranges::adjacent_find(found), found.end());
}

/// Splits a range at random until each piece is one element, whose visits it counts.
HEADRACE_ASYNC Task<> visit(std::span<uint32_t> visits, uint32_t seed) {
  while (visits.size() > 1) {
    seed = seed * 1'664'525 + 1'013'904'223;
    const size_t cut = 1 + (seed >> 8) % (visits.size() - 1);
    spawn(visit(visits.first(cut), ~seed));
    visits = visits.subspan(cut);
    if (seed >> 30 == 0) co_await yield();
  }
  visits[0] += 1;
}

TEST(Spawn, RunsEachTaskOnce) {
  EXPECT_TRUE(rc::check([] {
    Runtime runtime({.executors = *rc::gen::inRange(1U, kManyExecutors)});
    const size_t count = *rc::gen::inRange(1, 20'000);
    const std::span<uint32_t> visits = runtime.copy_in(std::vector<uint32_t>(count));
    runtime.block_on<visit>(visits, *rc::gen::arbitrary<uint32_t>());
    RC_ASSERT(std::ranges::count(runtime.copy_out(visits), 1) == std::ssize(visits));
  }));
}

TEST(Options, AreChecked) {
  const auto refusal = [](const Options& options) {
    return message_of<InputError>([&] { Runtime{options}; });
  };
  EXPECT_THAT(refusal({.executors = 5000}), HasSubstr("`executors` is 5000"));
  EXPECT_THAT(refusal({.slots = 17}), HasSubstr("`slots` is 17"));
  EXPECT_THAT(refusal({.slot_bytes = 100}), HasSubstr("`slot_bytes` is 100"));
  EXPECT_THAT(refusal({.deadline = {}}), HasSubstr("`deadline` is 0 ms"));
}

}  // namespace
}  // namespace headrace::async
