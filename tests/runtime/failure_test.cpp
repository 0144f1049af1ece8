// Faults, stalls and cancellation. Each ends in a report, and leaves the executable usable.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <sstream>

#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;

/// Expects one line of the report to say who, at which µop, and what.
void expect_finding(const std::string& report, std::string_view who, std::string_view uop,
                    std::string_view what) {
  std::vector<std::string> lines;
  std::istringstream stream(report);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  EXPECT_THAT(lines, Contains(AllOf(HasSubstr(who), HasSubstr(uop), HasSubstr(what)))) << report;
}

/// Each program here copies x to y if `knob` is 1, and goes wrong for some other value.
Program with_knob(std::string_view cores) {
  return program_of(fmt::format(R"(
    slots 1
    in_flight_bytes 16384
    arena_bytes 16384
    input knob i32[1, 1] copies=2
    input zero i32[1, 1]
    input x f32[2, 8]
    input w bf16[32, 64] tile=8x64
    input cache bf16[128, 128] tile=64x128
    output y f32[2, 8]
    scratch middle f32[2, 8]
    handoff passed f32[2, 8] copies=2
    dependency ready
    {})",
                                cores));
}

constexpr std::string_view kCopy = "copy out=f32@64 a=f32@0 rows=1 cols=4 recv send";

void expect_recovery(Rig& rig) {
  EXPECT_EQ(rig->launched(), 0);
  rig.write("knob", {1, 1});
  rig.write("x", ramp(16, 1));
  rig->run(1);
  EXPECT_THAT(rig.read("y", 1, 1), testing::ElementsAre(9, 10, 11, 12, 0, 0, 0, 0));
}

class Faults : public DeviceTest {
 protected:
  /// The µops run on core 1, with the knob in r1.
  void expect_fault(std::string_view memory, std::string_view compute, std::initializer_list<float> knobs,
                    std::string_view who, std::string_view uop, std::string_view what) {
    Rig rig(device(), with_knob(fmt::format(R"(
      core 0
      core 1
      memory
        read r1, knob[0, 0]
        {}
      compute 0
        read r1, knob[0, 0]
        {})",
                                            memory, compute)));
    for (const float knob : knobs) {
      SCOPED_TRACE(fmt::format("knob = {}", knob));
      rig.write("knob", {knob});
      const std::string report = rig.failure();
      EXPECT_THAT(report, HasSubstr("out of range"));
      expect_finding(report, who, uop, what);
      expect_recovery(rig);
      rig->cancel();
    }
  }

  static constexpr std::string_view kLoad = "load x[1, 0:4] to=f32@0 send \n";
  static constexpr std::string_view kStore = "\n store y[1, 0:4] from=f32@64 recv";

  void expect_load_fault(std::string_view load, std::initializer_list<float> knobs, std::string_view what) {
    expect_fault(fmt::format("{} {}", load, kStore), kCopy, knobs, "core 1,", "`load x[", what);
  }
};
HEADRACE_ON_EVERY_DEVICE(Faults);

TEST_P(Faults, RowRegister) {
  expect_load_fault("load x[r1, 0:4] to=f32@0 send", {2, -1, 0x1p30}, "outside `x`");
}

TEST_P(Faults, PlaneRegister) {
  expect_load_fault("isub r1, r1, 1 \n load x[r1, 1, 0:4] to=f32@0 send", {2, 0}, "outside `x`");
}

TEST_P(Faults, ColumnRegisterOutsideOrMisaligned) {
  expect_load_fault("isub r1, r1, 1 \n load x[1, r1+0:4] to=f32@0 send", {9, -3, 2}, "outside `x`");
}

TEST_P(Faults, LoadIndex) {
  expect_load_fault("load x[0, 0:4] to=f32@0 index=knob[0] send", {2, -1},
                    "into `x` through `knob`, outside [0, 2)");
}

TEST_P(Faults, StoreRegister) {
  expect_fault(fmt::format("{} store y[r1, 0:4] from=f32@64 recv", kLoad), kCopy, {2, -1}, "core 1,",
               "µop 2 `store", "outside `y`");
}

TEST_P(Faults, StoreThatWouldEndInsideAGranule) {
  Rig rig(device(), R"(
    arena_bytes 16
    input column i32[1, 1]
    output y f32[1, 6]
    core 0
    memory
      read r1, column[0, 0]
      store y[:, r1+0:2] from=f32@0)");
  EXPECT_THAT(rig.failure(), HasSubstr("out of range"));
  rig.write("column", {4});  // the rest of that granule is padding
  rig->run(1);
}

TEST_P(Faults, StoreIndex) {
  expect_fault(fmt::format("{} store y[0, 0:4] from=f32@64 index=knob[0] recv", kLoad), kCopy, {7},
               "core 1, store unit 0", "µop 2 `store", "the index 7 into `y`");
}

TEST_P(Faults, ReadInTheMemoryStream) {
  expect_fault(fmt::format("isub r1, r1, 1 \n read r2, knob[r1, 0] \n {} {}", kLoad, kStore), kCopy, {2, 0},
               "core 1, control unit", "µop 2 `read", "`knob`");
}

TEST_P(Faults, ReadInAComputeStream) {
  expect_fault(fmt::format("{} {}", kLoad, kStore),
               fmt::format("isub r1, r1, 1 \n read r2, knob[r1, 0] \n {}", kCopy), {2, 0},
               "core 1, compute stream 0", "µop 2 `read", "`knob`");
}

constexpr std::string_view kAttention =
    "attention out=bf16@256 q=bf16@128 k=bf16@128 v=bf16@128 scratch=f32@1024 fresh=1 cols=64 head=64 "
    "last=r2";

TEST_P(Faults, PageOutsideTheCache) {
  expect_fault(fmt::format("iadd r2, r0, 1 \n load.pages cache[0:64, :] index=knob[0] last=r2 send \n {} {}",
                           kLoad, kStore),
               fmt::format("iadd r2, r0, 1 \n {} \n {}", kAttention, kCopy), {2, -1}, "core 1, load unit 0",
               "µop 2 `load.pages", "`cache`");
}

TEST_P(Faults, MorePagesThanTheTableHas) {
  // The table lists one page, and the padding after it would pass for a second.
  expect_fault(fmt::format("imul r2, r1, 64 \n load.pages cache[0:64, :] index=zero[0] last=r2 send \n {} {}",
                           kLoad, kStore),
               fmt::format("imul r2, r1, 64 \n {} \n {}", kAttention, kCopy), {2}, "core 1,",
               "µop 2 `load.pages", "`cache`");
}

class Stalls : public DeviceTest {
 protected:
  /// With the knob at 0, a `loop r2, r1` leaves out what someone waits for.
  void expect_stall(std::string_view cores, std::string_view who, std::string_view uop,
                    std::string_view what) {
    Rig rig(device(), with_knob(cores), {.deadline = 500ms});
    const std::string report = rig.failure(2);
    EXPECT_THAT(report, HasSubstr("deadline"));
    expect_finding(report, who, uop, what);
    expect_recovery(rig);
  }

  /// Core 0 passes x on to core 1, unless the knob is 0.
  static std::string relay(std::string_view store, std::string_view load) {
    return fmt::format(R"(
      core 0
      memory
        read r1, knob[0, 0]
        load x[1, 0:4] to=f32@0 send
        loop r2, r1
          {0} from=f32@64 recv
        end
      compute 0
        {2}
      core 1
      memory
        {1} to=f32@0 send
        store y[1, 0:4] from=f32@64 recv
      compute 0
        {2})",
                       store, load, kCopy);
  }

  /// Core 0 computes nothing if the knob is 0. Its store is µop 1, and `rest` follows that.
  static std::string without_result(std::string_view rest) {
    return fmt::format(R"(
      core 0
      compute 0
        read r1, knob[0, 0]
        loop r2, r1
          {}
        end
      memory
        load x[1, 0:4] to=f32@0 send
        store y[1, 0:4] from=f32@64 recv
        {})",
                       kCopy, rest);
  }
};
HEADRACE_ON_EVERY_DEVICE(Stalls);

TEST_P(Stalls, Counter) {
  expect_stall(relay("store middle[0, 0:4] signal=ready", "load middle[0, 0:4] wait=ready flow=2"),
               "core 1, load unit 2, step 0", "µop 0 `load middle", "`ready`, which had 0 of 1 signals");
}

TEST_P(Stalls, Handoff) {
  expect_stall(relay("store.handoff passed[0, 0:4]", "load.handoff passed[0, 0:4]"),
               "core 1, load unit 0, step 0", "µop 0 `load.handoff", "the handoff `passed`");
}

TEST_P(Stalls, Operand) {
  expect_stall(fmt::format(R"(
    core 0
    memory
      read r1, knob[0, 0]
      loop r2, r1
        load x[1, 0:4] to=f32@0 send
      end
      store y[1, 0:4] from=f32@64 recv
    compute 0
      {})",
                           kCopy),
               "core 0, compute stream 0, step 0", "µop 0 `copy", "an operand");
}

TEST_P(Stalls, Result) {
  expect_stall(without_result(""), "core 0, store unit 0, step 0", "µop 1 `store", "a result");
}

TEST_P(Stalls, After) {
  expect_stall(fmt::format(R"(
    core 0
    memory
      read r1, knob[0, 0]
      load x[0, 0:4] to=f32@0 send
      store y[0, 0:4] from=f32@64 recv
      load x[1, 0:4] to=f32@0 after=1 flow=1 send
      store y[1, 0:4] from=f32@64 recv
    compute 0
      read r1, knob[0, 0]
      loop r2, r1
        {0}
        {0}
      end)",
                           kCopy),
               "core 0, load unit 1, step 0", "µop 3 `load", "the store named by `after`");
}

TEST_P(Stalls, Room) {
  expect_stall(without_result("loop r3, 100 \n store middle[0, 0:4] from=f32@64 \n end"),
               "core 0, control unit, step 0", "µop 3 `store", "room");
}

TEST_P(Stalls, PreviousStep) {
  expect_stall(without_result("core 1 \n memory \n store middle[0, 0:4] from=f32@0"), "core 1,", "step 1",
               "the previous step");
}

TEST_P(Stalls, Slot) {
  expect_stall(fmt::format(R"(
    core 0
    memory
      load.tiles w[:, :] block=8 send
      load x[1, 0:4] to=f32@0 send
      store y[1, 0:4] from=f32@64 recv
    compute 0
      read r1, knob[0, 0]
      loop r2, r1
        matvec out=f32@256 x=bf16@128 scratch=f32@1024 rows=1 cols=32 k=64 block=8
        {}
      end)",
                           kCopy),
               "core 0,", "µop 0 `load.tiles", "a free slot");
}

/// No time with the knob at 1, and centuries with it at 0.
constexpr std::string_view kSpin = R"(
  read r1, knob[0, 0]
  isub r1, r1, 1
  imul r1, r1, -2147483647
  loop r2, r1
    loop r3, r1
    end
  end)";

std::string spinning(std::string_view memory, std::string_view compute) {
  return fmt::format(R"(
    core 0
    memory
      {}
      load x[1, 0:4] to=f32@0 after=1 send
      store y[1, 0:4] from=f32@64 recv
    compute 0
      {}
      {})",
                     memory, compute, kCopy);
}

TEST_P(Stalls, LoopInTheMemoryStream) {
  expect_stall(spinning(kSpin, ""), "core 0, control unit", "µop", "in a loop");
}

TEST_P(Stalls, LoopInAComputeStream) {
  expect_stall(spinning("", kSpin), "core 0, compute stream 0", "µop", "in a loop");
}

class Cancel : public DeviceTest {
 protected:
  /// Step 0 ends and step 1 spins, so that the launch is known to have started.
  void expect_cancelled_loop(std::string_view cores, std::string_view who) {
    Rig rig(device(), with_knob(cores));
    rig.write("knob", {1, 0});
    rig->launch(2);
    ASSERT_TRUE(rig->wait(1, 10s));
    ASSERT_FALSE(rig->wait(2, 200ms));
    const std::string report = rig->cancel();
    EXPECT_THAT(report, HasSubstr("cancelled"));
    expect_finding(report, who, "step 1", "in a loop");
    expect_recovery(rig);
  }
};
HEADRACE_ON_EVERY_DEVICE(Cancel);

TEST_P(Cancel, ReportsNothingWhenIdle) {
  Rig rig(device(), with_knob(spinning("", "")));
  EXPECT_EQ(rig->cancel(), "");
  expect_recovery(rig);
}

TEST_P(Cancel, EndsALongLaunchAndThoseBehindIt) {
  Rig rig(device(), with_knob(spinning("", "")));
  rig->launch(1'000'000'000);
  rig->launch(1'000'000'000);
  ASSERT_TRUE(rig->wait(10, 10s));
  EXPECT_THAT(rig->cancel(), HasSubstr("cancelled"));
  expect_recovery(rig);
}

TEST_P(Cancel, EndsAnEmptyLoopInTheMemoryStream) {
  expect_cancelled_loop(spinning(kSpin, ""), "core 0, control unit");
}

TEST_P(Cancel, EndsAnEmptyLoopInAComputeStream) {
  expect_cancelled_loop(spinning("", kSpin), "core 0, compute stream 0");
}

TEST_P(Cancel, IsImpliedByDestruction) {
  {
    Rig rig(device(), with_knob(spinning(kSpin, kSpin)));
    rig->launch(1);
    ASSERT_FALSE(rig->wait(1, 20ms));
  }
  Rig rig(device(), with_knob(spinning("", "")));
  expect_recovery(rig);
}

}  // namespace
}  // namespace headrace
