// Tasks beside a µop program. There is one root task, since on a GPU each is a build of the interpreter.
#include "support.h"

#include "headrace/async/program.h"

namespace headrace::async {
namespace {

// Core 0 doubles x, and core 1 doubles that.
constexpr std::string_view kQuadruple = R"(headrace-program 4
arena_bytes 256
input x f32[1, 32]
scratch twice f32[1, 32]
output y f32[1, 32]
dependency fed
dependency halfway
dependency done
core 0
memory
  load x[:, :] to=f32@0 wait=fed after=1 send
  store twice[:, :] from=f32@128 signal=halfway recv
compute 0
  add out=f32@128 a=f32@0 b=f32@0 rows=1 cols=32 recv send
core 1
memory
  load twice[:, :] to=f32@0 wait=halfway after=1 send
  store y[:, :] from=f32@128 signal=done recv
compute 0
  add out=f32@128 a=f32@0 b=f32@0 rows=1 cols=32 recv send
)";

struct Ports {
  std::span<float> x, y;
  Counter *fed, *done;
};

/// Feeds each step's y, plus one, back as the next x, through a slot.
HEADRACE_ASYNC Task<float> feed_back(Ports ports, uint32_t first_step, uint32_t steps) {
  Slot slot = co_await Slot::acquire();
  auto* const values = slot.data<float>();
  co_await for_each(32, [=](uint32_t i) { values[i] = static_cast<float>(i); });
  for (uint32_t step = first_step; step < first_step + steps; ++step) {
    co_await slot.store(ports.x);
    ports.fed->signal();
    co_await ports.done->reaches(step + 1);
    co_await slot.load(ports.y);
    co_await for_each(32, [=](uint32_t i) { values[i] += 1; });
  }
  co_return values[31];
}

using Fed = Program<feed_back>;

Ports ports_of(const Fed& program) {
  return {program.tensor<float>("x"), program.tensor<float>("y"), program.dependency("fed"),
          program.dependency("done")};
}

TEST(Programs, TradeWithATaskAcrossStepsAndRuns) {
  Runtime runtime({.slots = 1});
  Fed program(runtime, kQuadruple);
  EXPECT_EQ(program.run(3, ports_of(program), 0U, 3U), ((31 * 4 + 1) * 4 + 1) * 4 + 1);
  EXPECT_EQ(program.run(1, ports_of(program), 3U, 1U), 31 * 4 + 1);
}

TEST(Programs, EndWhenTheirTaskFailsAndThenStartAfresh) {
  Runtime runtime({.slots = 1});
  Fed program(runtime, kQuadruple);
  Ports askew = ports_of(program);
  askew.x = askew.x.first(3);
  const std::string report = message_of([&] { program.run(1, askew, 0U, 1U); });
  EXPECT_THAT(report, HasSubstr("a copy of 12 bytes"));
  EXPECT_THAT(report, HasSubstr("cancelled"));
  EXPECT_EQ(program.run(1, ports_of(program), 0U, 1U), 31 * 4 + 1);
}

TEST(Programs, ReportBothSidesOfAStall) {
  Runtime runtime({.slots = 1, .deadline = kShortDeadline});
  Fed program(runtime, kQuadruple);
  Ports crossed = ports_of(program);
  std::swap(crossed.fed, crossed.done);
  const std::string report = message_of([&] { program.run(1, crossed, 0U, 1U); });
  EXPECT_THAT(report, HasSubstr("waited for a counter, which had 0 of 1 signals"));
  EXPECT_THAT(report, HasSubstr("waited for the dependency `fed`"));
}

TEST(Programs, NameWhatTheyLack) {
  Runtime runtime;
  const Fed program(runtime, kQuadruple);
  EXPECT_THAT(message_of<InputError>([&] { program.tensor<float>("twice"); }),
              HasSubstr("no input or output `twice`"));
  EXPECT_THAT(message_of<InputError>([&] { program.dependency("x"); }), HasSubstr("no dependency `x`"));
  EXPECT_THAT(message_of<InputError>([&] { program.dependency("fed", 1); }), HasSubstr("no plane 1"));
  EXPECT_THAT(message_of<InputError>([&] { Fed(runtime, "headrace-program 4\nstreams 2\ncore 0\n"); }),
              HasSubstr("has one stream"));
}

}  // namespace
}  // namespace headrace::async
