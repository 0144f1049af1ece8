// Wide programs: few slots for entries of every kind, and clusters that stall or are cancelled.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

#include "check/check.h"
#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

using namespace std::chrono_literals;
using testing::ContainsRegex;
using testing::HasSubstr;

constexpr uint32_t kDepth = 320, kOutputs = 128;

/// Integers from -1 to 1, so that every sum below is exact, and with no short period.
Values pattern(size_t count, uint32_t seed) {
  std::minstd_rand random(seed + 1);
  Values values(count);
  for (float& value : values) value = static_cast<float>(random() % 3) - 1;
  return values;
}

/// x times the transpose of w, whose rows have kDepth columns.
Values product(const Values& x, const Values& w) {
  Values sums;
  for (auto row = x.begin(); row != x.end(); row += kDepth) {
    for (auto output = w.begin(); output != w.end(); output += kDepth)
      sums.push_back(std::inner_product(row, row + kDepth, output, 0.0F));
  }
  return sums;
}

/// The load of a weave that waits for a counter.
enum class Late : uint8_t {
  kX,  // its core lets the multicast fill the slots and never frees them, which on a GPU stops the other core
       // in the middle of its product
  kWeights,  // its core never gets to the multicast
};

/// Two cores multiply their halves of x by weights that they share, in a run that is longer than the slots.
/// One waits for a store of the other, which a knob of 0 leaves out. On a GPU, core 1 sends the weights.
Program cluster(uint32_t late_core, Late late) {
  std::string text = R"(
    slots 4
    in_flight_bytes 16384
    arena_bytes 16
    cluster 2
    input knob i32[1, 1] copies=2
    input x bf16[256, 320] tile=128x64
    input w bf16[128, 320] tile=128x64
    output y f32[256, 128]
    scratch flag f32[1, 4]
    dependency ready)";
  for (const uint32_t core : {0, 1}) {
    const auto wait = [&](Late load) { return core == late_core && load == late ? "wait=ready" : ""; };
    text += fmt::format(R"(
      core {0}
      memory
        read r1, knob[0, 0]
        loop r2, {1}
          store flag[:, :] from=f32@0 signal=ready
        end
        load.tiles x[{2}, :] block=128 weave=2 more {3} send
        load.multicast w[:, :] block=128 weave=2 flow=1 {4} send
        store.tiles y[{2}, :] recv
      compute 0
        matmul rows=128 cols=128 k=320 out=f32 async hold send)",
                        core, core == late_core ? "0" : "r1", core == 0 ? "0:128" : "128:256", wait(Late::kX),
                        wait(Late::kWeights));
  }
  return program_of(text);
}

class WideFailures : public DeviceTest {
 protected:
  static void expect_recovery(Rig& rig) {
    EXPECT_EQ(rig->launched(), 0);
    const Values x = pattern(size_t{256} * kDepth, 1), w = pattern(size_t{kOutputs} * kDepth, 2);
    rig.write("knob", {1, 1});
    rig.write("x", x);
    rig.write("w", w);
    rig->run(3);
    EXPECT_EQ(rig.read("y"), product(x, w));
  }

  void expect_stall(Late late, std::string_view load) {
    for (const uint32_t core : {0, 1}) {
      SCOPED_TRACE(fmt::format("core {} is late", core));
      Rig rig(device(), cluster(core, late), {.deadline = 500ms});
      const std::string report = rig.failure(2);
      EXPECT_THAT(report, HasSubstr("deadline"));
      EXPECT_THAT(report,
                  ContainsRegex(fmt::format("core {}, {}[^\n]*`ready`, which had 0 of 1", core, load)));
      EXPECT_THAT(report, ContainsRegex("`matmul [^\n]*waited for an operand"));
      if (on_gpu() && core == 0) {
        EXPECT_THAT(report, HasSubstr("a slot in the other core of its cluster"));
      }
      expect_recovery(rig);
    }
  }
};
HEADRACE_ON_EVERY_DEVICE(WideFailures);

TEST_P(WideFailures, StallBeforeAMulticast) {
  expect_stall(Late::kWeights, "load unit 1, step 0, µop 5 `load.multicast");
}

TEST_P(WideFailures, StallInsideAProduct) {
  expect_stall(Late::kX, "load unit 0, step 0, µop 4 `load.tiles");
}

TEST_P(WideFailures, CancellingEndsALongLaunchAndThoseBehindIt) {
  Rig rig(device(), cluster(1, Late::kWeights));
  for (int round = 0; round < 3; ++round) {
    rig.write("knob", {1, 1});
    rig->launch(1'000'000'000);
    rig->launch(1'000'000'000);
    ASSERT_TRUE(rig->wait(3, 10s));
    EXPECT_THAT(rig->cancel(), HasSubstr("cancelled"));
  }
  expect_recovery(rig);
}

TEST_P(WideFailures, CancellingEndsAClusterThatIsStuck) {
  for (const uint32_t core : {0, 1}) {
    for (const Late late : {Late::kX, Late::kWeights}) {
      Rig rig(device(), cluster(core, late));
      rig.write("knob", {1, 0});
      rig->launch(2);
      ASSERT_TRUE(rig->wait(1, 10s));
      // The adversarial scheduler sees a stall at once, and may end the launch first.
      EXPECT_THAT(rig->cancel(),
                  ContainsRegex(GetParam() == "adversarial" ? "cancelled|deadline" : "cancelled"));
      expect_recovery(rig);
    }
  }
}

class WideSlots : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(WideSlots);

/// Each core sums four places, which is more than it has slots, and hands that to the other. It multiplies
/// what it gets by `small`, and then its rows of x by w. A step has 29 entries, so each starts at another
/// slot and another place in the queue.
Program mixed(std::string_view load_of_weights) {
  std::string text = R"(
    slots 3
    in_flight_bytes 16384
    arena_bytes 8192
    cluster 2
    input parts bf16[8, 320] copies=4
    input small bf16[48, 320] tile=8x320
    input x bf16[168, 320] copies=4 tile=128x64
    input w bf16[128, 320] tile=128x64
    input bias f32[168, 128] tile=128x32
    output row f32[2, 48] copies=4
    output y f32[168, 128] copies=4
    handoff sum bf16[2, 320] copies=2)";
  for (const uint32_t core : {0, 1}) {
    text += fmt::format(R"(
      core {0}
      memory
        iadd r1, r0, {4}
        load parts[r1+0, :] to=bf16@0 after=1 send
        load parts[r1+1, :] to=bf16@640 after=1 flow=1 send
        load parts[r1+2, :] to=bf16@1280 after=1 flow=2 send
        load parts[r1+3, :] to=bf16@1920 after=1 flow=3 send
        store.handoff sum[{0}, :] from=bf16@0 recv
        load.handoff sum[{1}, :] to=bf16@2560 flow=4 send
        load.tiles small[:, :] block=8 send
        store row[{0}, :] from=f32@3200 recv
        load.tiles x[{2}, :] block=128 weave=2 more send
        {5} w[:, :] block=128 weave=2 flow=1 send
        load.tiles bias[{2}, :] block=128 flow=2 send
        store.tiles y[{2}, :] recv
      compute 0
        add out=bf16@0 a=bf16@0 b=bf16@640 rows=1 cols=320 recv=4
        add out=bf16@0 a=bf16@0 b=bf16@1280 rows=1 cols=320
        add out=bf16@0 a=bf16@0 b=bf16@1920 rows=1 cols=320 send
        matvec out=f32@3200 x=bf16@2560 scratch=f32@4096 rows=1 cols=48 k=320 block=8 recv send
        matmul rows={3} cols=128 k=320 out=f32 adds addend=f32 send)",
                        core, 1 - core, core == 0 ? "0:128" : "128:168", core == 0 ? 128 : 40, 4 * core,
                        load_of_weights);
  }
  return program_of(text);
}

/// What each core gets from the other: the sum of the last four rows, and then of the first four.
Values crossed_sums(const Values& parts) {
  Values sums(size_t{2} * kDepth);
  for (size_t i = 0; i < parts.size(); ++i) sums[(1 - i / kDepth / 4) * kDepth + i % kDepth] += parts[i];
  return sums;
}

TEST_P(WideSlots, ThreeServeEveryKindOfEntry) {
  constexpr uint32_t kCopies = 4, kRows = 168;
  const Values small = pattern(size_t{48} * kDepth, 1), w = pattern(size_t{kOutputs} * kDepth, 2);
  const Values bias = pattern(size_t{kRows} * kOutputs, 3);
  for (const char* load : {"load.tiles", "load.multicast"}) {
    const Program program = mixed(load);
    const std::optional<Finding> finding = check_program(program);
    ASSERT_FALSE(finding) << to_text(program, *finding);
    Rig rig(device(), program);
    rig.write("small", small);
    rig.write("w", w);
    rig.write("bias", bias);

    uint32_t begin = 0;
    for (const uint32_t end : {1, 5, 7, 10}) {
      const auto parts = [](uint32_t step) { return pattern(size_t{8} * kDepth, 10 + step); };
      const auto x = [](uint32_t step) { return pattern(size_t{kRows} * kDepth, 30 + step); };
      for (uint32_t step = begin; step < end; ++step) {
        rig.write("parts", parts(step), uint64_t{step % kCopies} * 8);
        rig.write("x", x(step), uint64_t{step % kCopies} * kRows);
      }
      rig->run(end - begin);
      for (uint32_t step = std::exchange(begin, end); step < end; ++step) {
        SCOPED_TRACE(fmt::format("{}, step {}", load, step));
        Values y = product(x(step), w);
        std::ranges::transform(y, bias, y.begin(), std::plus());
        EXPECT_EQ(rig.read("y", uint64_t{step % kCopies} * kRows, kRows), y);
        EXPECT_EQ(rig.read("row", uint64_t{step % kCopies} * 2, 2),
                  product(crossed_sums(parts(step)), small));
      }
    }
  }
}

}  // namespace
}  // namespace headrace
