// Pools and split cores in programs written by hand: what runs, what the checker refuses, and what cannot be
// read.
#include <gmock/gmock.h>

#include "check/edited.h"
#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre, testing::HasSubstr;

/// y = (2x)² + x, in four steps of which the middle two are claimed. The task that is ready last is listed
/// first.
constexpr std::string_view kRelay = R"(headrace-program 5
slots 2
in_flight_bytes 16384
arena_bytes 128
streams 2
input x f32[1, 4]
scratch a f32[1, 4]
scratch b f32[1, 4]
scratch c f32[1, 4]
output y f32[1, 4]
dependency a.done
dependency b.done
dependency c.done

core 0
memory
  load x[:, :] to=f32@0 after=1 send
  store a[:, :] from=f32@16 signal=a.done recv
  claim 0
compute 0
  copy out=f32@16 a=f32@0 rows=1 cols=4 recv send
  claim 0
compute 1
  claim 0

core 1
memory
  claim 0
  load c[:, :] to=f32@0 wait=c.done after=1 send
  load x[:, :] to=f32@16 after=1 send
  store y[:, :] from=f32@32 recv
compute 0
  claim 0
  add out=f32@32 a=f32@0 b=f32@16 rows=1 cols=4 recv=2 send
compute 1
  claim 0

task 0 pool=0
memory
  load b[:, :] to=f32@0 wait=b.done after=1 send
  store c[:, :] from=f32@16 signal=c.done recv
compute 0
  mul out=f32@16 a=f32@0 b=f32@0 rows=1 cols=4 recv send

task 1 pool=0
memory
  load a[:, :] to=f32@64 wait=a.done after=1 flow=3 stream=1 send
  store b[:, :] from=f32@80 signal=b.done stream=1 recv
compute 1
  add out=f32@80 a=f32@64 b=f32@64 rows=1 cols=4 recv send
)";

/// Task 1 waits for task 0, which waits for it.
const Edits kCycle{{"wait=a.done", "wait=c.done"}};

class Pooled : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Pooled);

TEST_P(Pooled, TasksRunOnceTheirCountersAreCompleteInEveryStep) {
  Rig rig(device(), parse_program(kRelay, "p"));
  for (const uint32_t steps : {1, 2, 101}) {
    const auto x = static_cast<float>(steps);
    rig.write("x", {0, 1, -1, x});
    rig->run(steps);
    EXPECT_THAT(rig.read("y"), ElementsAre(0, 5, 3, 4 * x * x + x));
  }
}

TEST_P(Pooled, TasksThatNeverBecomeReadyEndInAReport) {
  Rig rig(device(), parse_program(edited(kRelay, kCycle), "p"), {.deadline = 100ms});
  for (int again = 0; again < 2; ++again) EXPECT_THAT(rig.failure(), HasSubstr("`claim 0`"));
}

TEST(PoolRules, HoldForAnyCoreThatClaimsATask) {
  EXPECT_EQ(verdict(kRelay), "passes");
  EXPECT_THAT(verdict(kRelay, kCycle), breaks("deadlock", "never becomes ready"));
  EXPECT_THAT(verdict(kRelay, {{" wait=b.done", ""}}), testing::Ne("passes"));
  EXPECT_THAT(verdict(kRelay, {{" wait=c.done", ""}}), breaks("race"));
  EXPECT_THAT(verdict(kRelay, {{"wait=b.done after=1", "wait=b.done"}}), breaks("race", "`after=1`"));
  // What core 0 has left in its arena is no use to a task, which another core may claim.
  EXPECT_THAT(verdict(kRelay, {{"mul out=f32@16 a=f32@0 b=f32@0", "mul out=f32@16 a=f32@0 b=f32@32"}}),
              HasSubstr("holds no data"));
  // The two streams' tasks may run on one core at once.
  EXPECT_THAT(verdict(kRelay, {{"to=f32@64", "to=f32@0"}, {"a=f32@64 b=f32@64", "a=f32@0 b=f32@0"}}),
              breaks("race"));
}

TEST(PoolRules, AreReadWithTheLineThatBreaksThem) {
  const auto refusal = [](Edits edits, const char* cause) {
    EXPECT_THAT([&] { verdict(kRelay, edits); }, testing::ThrowsMessage<InputError>(HasSubstr(cause)));
  };
  refusal({{"compute 1\n  claim 0\n", ""}}, "p:15: each section of each core must claim every pool");
  refusal({{"  claim 0\n", "  loop r1, 1\n  claim 0\n  end\n"}}, "cannot be in a loop");
  refusal({{"task 1 pool=0", "task 1 pool=2"}}, "cannot be in pool 2");
  refusal({{"task 1", "task 2"}}, "expected task 1");
  refusal({{"flow=3 stream=1", "flow=3"}}, "serve one stream");
  refusal({{"  store c[:, :] from=f32@16 signal=c.done recv\n", ""}}, "a task has one store");
  refusal({{"streams 2", "streams 2\ncluster 2"}}, "cannot have clusters");
  refusal({{"  add out=f32@80 a=f32@64 b=f32@64 rows=1 cols=4", "  matmul rows=8 cols=8 k=64"}},
          "no µop that can take tiles");
  refusal({{"  mul out=f32@16 a=f32@0 b=f32@0 rows=1 cols=4", "  matmul rows=8 cols=256 k=64"}},
          "at most 128 `cols`");
}

}  // namespace
}  // namespace headrace
