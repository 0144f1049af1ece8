// What passes between cores, between steps, and to the host: counters, handoffs and rings of copies.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;

class Steps : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Steps);

/// Each step adds one to `count`.
constexpr std::string_view kCount = R"(
  arena_bytes 48
  input one f32[1, 1]
  output count f32[1, 1]
  core 0
  memory
    load one[:, :] to=f32@0 after=1 send
    load count[:, :] to=f32@16 send
    store count[:, :] from=f32@32 recv
  compute 0
    add out=f32@32 a=f32@0 b=f32@16 rows=1 cols=1 recv=2 send)";

TEST_P(Steps, AProgramWithoutUopsEnds) {
  Rig rig(device(), "core 0 \n core 1");
  rig->run(3);
  EXPECT_EQ(rig->launched(), 3);
}

TEST_P(Steps, AStepSeesTheStoresOfTheOneBefore) {
  Rig rig(device(), kCount);
  rig.write("one", {1});
  rig->run(200);
  EXPECT_EQ(rig.read("count"), Values{200});
}

TEST_P(Steps, AWriteTakesEffectBetweenQueuedLaunches) {
  Rig rig(device(), kCount);
  for (const float addend : {1.0F, 100.0F, 10000.0F}) {
    rig.write("one", {addend});
    rig->launch(30);
  }
  EXPECT_EQ(rig->launched(), 90);
  EXPECT_EQ(rig.read("count"), Values{303030});
}

TEST_P(Steps, TwoExecutablesTakeTurns) {
  Rig first(device(), kCount);
  Rig second(device(), kCount);
  first.write("one", {1});
  second.write("one", {2});
  for (int turn = 0; turn < 3; ++turn) {
    first->launch(5);
    second->launch(7);
  }
  EXPECT_EQ(second.read("count"), Values{42});
  EXPECT_EQ(first.read("count"), Values{15});
}

TEST_P(Steps, ACounterWaitsForEveryCore) {
  // Each core adds one to its part of `state`, and the last also copies the whole of it.
  const uint32_t cores = std::max(device().machine().cores, 3U);
  std::string text = fmt::format(R"(
    arena_bytes 16384
    input one f32[1, 1]
    input state f32[{0}, 1]
    output all f32[{0}, 1]
    dependency updated signals={0})",
                                 cores);
  for (uint32_t core = 0; core < cores; ++core) {
    const auto if_last = [&](const std::string& uops) { return core + 1 == cores ? uops : ""; };
    text +=
        fmt::format(R"(
      core {0}
      memory
        load one[:, :] to=f32@0 after=1 send
        load state[{0}, :] to=f32@16 send
        store state[{0}, :] from=f32@32 signal=updated recv
        {1}
      compute 0
        add out=f32@32 a=f32@0 b=f32@16 rows=1 cols=1 recv=2 send
        {2})",
                    core,
                    if_last("load state[:, :] to=f32@64/16 wait=updated send \n"
                            "store all[:, :] from=f32@8192/16 recv"),
                    if_last(fmt::format("copy out=f32@8192/16 a=f32@64/16 rows={} cols=1 recv send", cores)));
  }
  Rig rig(device(), text);
  rig.write("one", {1});
  rig.write("state", ramp(cores));
  for (const uint32_t steps : {1, 2, 20}) {
    rig->run(steps);
    EXPECT_EQ(rig.read("all"), ramp(cores, static_cast<float>(rig->launched())));
  }
}

TEST_P(Steps, EachPlaneHasItsOwnCounter) {
  // The cores take turns: core 0 doubles plane i of `a` into `b`, and core 1 copies that to plane i + 1.
  Rig rig(device(), R"(
    arena_bytes 32
    input a f32[11, 1, 1]
    scratch b f32[10, 1, 1]
    dependency a_ready planes=11
    dependency b_ready planes=10
    core 0
    memory
      load a[0, :, :] to=f32@0 send
      loop r1, 10
        store b[r1, :, :] from=f32@16 signal=b_ready recv
        continue_if r1 == 9
        load a[r1+1, :, :] to=f32@0 wait=a_ready send
      end
    compute 0
      loop r1, 10
        add out=f32@16 a=f32@0 b=f32@0 rows=1 cols=1 recv send
      end
    core 1
    memory
      loop r1, 10
        load b[r1, :, :] to=f32@0 wait=b_ready send
        store a[r1+1, :, :] from=f32@16 signal=a_ready recv
      end
    compute 0
      loop r1, 10
        copy out=f32@16 a=f32@0 rows=1 cols=1 recv send
      end)");
  for (const float first : {1.0F, 3.0F}) {
    rig.write("a", {first});
    rig->run(1);
    Values expected{first};
    while (expected.size() < 11) expected.push_back(2 * expected.back());
    EXPECT_EQ(rig.read("a"), expected);
  }
}

TEST_P(Steps, AHandoffNeverGivesAnOlderStepsData) {
  // Cores 0 and 1 each add one to their part of `state`, and hand it to core 2, which stores it back.
  const auto producer = [](int core, std::string_view cols, int width) {
    return fmt::format(R"(
      core {0}
      memory
        load ones[:, {1}] to=f32@0 after=1 send
        load state[:, {1}] to=f32@1024/512 send
        store.handoff passed[:, {1}] from=f32@2048/512 recv
      compute 0
        add out=f32@2048/512 a=f32@1024/512 b=f32@0 rows=2 cols={2} recv=2 send)",
                       core, cols, width);
  };
  Rig rig(device(), fmt::format(R"(
    arena_bytes 4096
    input ones f32[1, 150]
    output state f32[2, 150]
    handoff passed f32[2, 150] copies=2
    {}
    {}
    core 2
    memory
      load.handoff passed[:, :] to=f32@0/608 send
      store state[:, :] from=f32@2048/608 recv
    compute 0
      copy out=f32@2048/608 a=f32@0/608 rows=2 cols=150 recv send)",
                                producer(0, "0:52", 52), producer(1, "52:150", 98)));
  rig.write("ones", Values(150, 1));
  rig.write("state", ramp(300));
  for (const uint32_t steps : {1, 1, 1, 2, 3, 100}) {
    rig->run(steps);
    ASSERT_EQ(rig.read("state"), ramp(300, static_cast<float>(rig->launched())))
        << "after " << rig->launched();
  }
}

TEST_P(Steps, AHandoffCarriesAWordThatMeansUnwritten) {
  // Nothing computes on the words, since arithmetic might change a NaN before the store saw it.
  Rig rig(device(), R"(
    arena_bytes 32
    input x f32[1, 4]
    output y f32[1, 4]
    handoff passed f32[1, 4] copies=2
    core 0
    memory
      load x[:, :] to=f32@0 after=1 send
      store.handoff passed[:, :] from=f32@0 recv
    compute 0
      copy out=f32@16 a=f32@0 rows=1 cols=4 recv send
    core 1
    memory
      load.handoff passed[:, :] to=f32@0 send
      store y[:, :] from=f32@0 recv
    compute 0
      copy out=f32@16 a=f32@0 rows=1 cols=4 recv send)");
  std::array<uint32_t, 4> words{0, kUnwritten, kUnwritten - 1, kUnwritten};
  rig.buffer("x").write(0, std::as_bytes(std::span(words)));
  rig->run(3);
  rig.buffer("y").read(0, std::as_writable_bytes(std::span(words)));
  EXPECT_EQ(words, (std::array<uint32_t, 4>{0, kWrittenNan, kUnwritten - 1, kWrittenNan}));
}

TEST_P(Steps, EachStepUsesItsOwnCopyOfTensorsAndTables) {
  Rig rig(device(), R"(
    arena_bytes 48
    input x f32[3, 1] copies=2
    input row i32[1, 1] copies=4
    output y f32[2, 1] copies=8
    core 0
    memory
      read r1, row[0, 0]
      load x[r1, :] to=f32@0 after=1 send
      load x[0, :] to=f32@16 index=row[0] after=1 send
      store y[:, :] from=f32@0/16 recv
    compute 0
      copy out=f32@32 a=f32@0 rows=1 cols=1 recv=2 send)");
  rig.write("x", {10, 11, 12, 20, 21, 22});
  rig.write("row", {2, 0, 1, 1});
  rig->run(3);
  rig->run(3);
  EXPECT_EQ(rig.read("y"), (Values{12, 12, 20, 20, 11, 11, 21, 21, 12, 12, 20, 20, 0, 0, 0, 0}));
}

/// Each step doubles its copy of `ring` into the next step's.
constexpr std::string_view kDoubling = R"(
  arena_bytes 32
  output ring f32[1, 1] copies=8
  core 0
  memory
    load ring[:, :] to=f32@0 send
    store ring[:, :] from=f32@16 next recv
  compute 0
    add out=f32@16 a=f32@0 b=f32@0 rows=1 cols=1 recv send)";

TEST_P(Steps, NextFeedsTheFollowingStep) {
  Rig rig(device(), kDoubling);
  rig.write("ring", {1});
  rig->run(3);
  rig->run(7);
  EXPECT_EQ(rig.read("ring"), (Values{256, 512, 1024, 8, 16, 32, 64, 128}));
}

TEST_P(Steps, TheHostReadsEachStepAsItCloses) {
  Rig rig(device(), kDoubling, {.outputs = Residence::kHost});
  rig.write("ring", {1});
  rig->launch(7);
  for (uint32_t step = 1; step <= 7; ++step) {
    ASSERT_TRUE(rig->wait(step, 10s));
    EXPECT_EQ(rig.read("ring", step, 1), Values{static_cast<float>(1 << step)});
  }
}

}  // namespace
}  // namespace headrace
