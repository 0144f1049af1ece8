// Control µops, which must do the same in a memory stream and in a compute stream.
#include <fmt/format.h>

#include "example.h"
#include "isa/text.h"
#include "runtime/rig.h"
#include "support/devices.h"

namespace headrace {
namespace {

class Control : public DeviceTest {
 protected:
  /// Runs `code` in both streams, for two steps so that registers left over from the first would show.
  /// It must leave r1 in [-64, 64). The memory stream reveals r1 as an address, and the compute stream
  /// as a number of additions.
  void expect_r1(int expected, std::string_view code) {
    Rig rig(device(), fmt::format(R"(
      arena_bytes 48
      input numbers f32[128, 1]
      input table i32[3, 40]
      output seen f32[2, 1]
      core 0
      memory
        {0}
        load numbers[r1+64, :] to=f32@0 after=1 send
        load numbers[0, :] to=f32@16 after=1 send
        load numbers[65, :] to=f32@32 after=1 send
        store seen[0, :] from=f32@0 recv
        store seen[1, :] from=f32@16
      compute 0
        {0}
        copy out=f32@16 a=f32@16 rows=1 cols=1 recv=3
        loop r15, r1+64
          add out=f32@16 a=f32@16 b=f32@32 rows=1 cols=1
        end
        copy out=f32@16 a=f32@16 rows=1 cols=1 send)",
                                  code));
    rig.write("numbers", ramp(128, -64));
    rig.write("table", ramp(120, -60));
    rig->run(2);
    const Values seen = rig.read("seen");
    EXPECT_EQ(seen[0], expected) << "in the memory stream, after\n" << code;
    EXPECT_EQ(seen[1], expected) << "in the compute stream, after\n" << code;
  }
};
HEADRACE_ON_EVERY_DEVICE(Control);

TEST_P(Control, RegistersStartEachStepAtZero) {
  expect_r1(0, "");
  expect_r1(1, "iadd r14, r14, 1 \n iadd r1, r1, r14");
}

TEST_P(Control, AddsSubtractsAndMultiplies) {
  expect_r1(12, "iadd r2, r0, 5 \n iadd r1, r2, r2+2");
  expect_r1(-9, "iadd r2, r0, 5 \n isub r1, r2, 14");
  expect_r1(-35, "iadd r2, r0, 5 \n imul r1, r2, r2-12");
}

TEST_P(Control, ArithmeticWraps) {
  expect_r1(-2, "iadd r2, r0, 2147483647 \n iadd r1, r2, r2");
  expect_r1(31, "iadd r2, r0, -2147483648 \n isub r2, r2, 1 \n idiv r1, r2, 67108864");
  expect_r1(1, "iadd r2, r0, 2147483647 \n imul r1, r2, r2");
}

TEST_P(Control, DivisionTruncatesAndIsZeroWhereUndefined) {
  expect_r1(-3, "iadd r2, r0, -7 \n idiv r1, r2, 2");
  expect_r1(0, "iadd r1, r0, 7 \n idiv r1, r1, 0");
  expect_r1(0, "iadd r1, r0, -2147483648 \n idiv r1, r1, -1");
}

TEST_P(Control, MinAndMaxAreSigned) {
  expect_r1(-4, "iadd r2, r0, -4 \n imin r1, r2, 3");
  expect_r1(3, "iadd r2, r0, -4 \n imax r1, r2, 3");
}

TEST_P(Control, ReadsATable) {
  expect_r1(-60 + 40 + 37, "read r1, table[1, 37]");
  expect_r1(-60 + 80 + 2, "iadd r1, r0, 1 \n read r1, table[r1+1, 2]");
  expect_r1(-60 + 5, "iadd r2, r0, -2 \n read r1, table[r2+2, 5]");
}

TEST_P(Control, LoopCountsFromZero) { expect_r1(0 + 1 + 2 + 3 + 4, "loop r2, 5 \n iadd r1, r1, r2 \n end"); }

TEST_P(Control, LoopLeavesItsCountInTheCounter) { expect_r1(7, "loop r1, 7 \n end"); }

TEST_P(Control, LoopWithoutIterationsIsSkipped) {
  expect_r1(0, "loop r2, 0 \n iadd r1, r1, 1 \n end");
  expect_r1(0, "loop r2, -3 \n iadd r1, r1, 1 \n end");
}

TEST_P(Control, InnerLoopTakesItsBoundFromARegister) {
  expect_r1(1 + 2 + 3 + 4, "loop r2, 4 \n loop r3, r2+1 \n iadd r1, r1, 1 \n end \n end");
}

TEST_P(Control, ContinueIfCompares) {
  // The loop adds up those of -2, -1, ..., 4 for which the comparison with 2 fails.
  for (const auto& [compare, sum] :
       {std::pair{"==", 5}, {"!=", 2}, {"<", 9}, {"<=", 7}, {">", 0}, {">=", -2}}) {
    expect_r1(sum,
              fmt::format("loop r2, 7 \n isub r3, r2, 2 \n continue_if r3 {} 2 \n iadd r1, r1, r3 \n end",
                          compare));
  }
}

TEST_P(Control, ContinueIfSkipsOnlyTheInnermostLoop) {
  expect_r1(3 + 3 * 10, R"(
    loop r2, 3
      loop r3, 3
        continue_if r3 >= r2
        iadd r1, r1, 1
      end
      iadd r1, r1, 10
    end)");
}

TEST_P(Control, JumpsOverMoreUopsThanAnyFetchHolds) {
  std::string body;
  for (int i = 0; i < 300; ++i) body += "iadd r3, r3, 1\n";
  expect_r1(6, fmt::format("loop r2, 3 \n continue_if r2 == 1 \n {} end \n idiv r1, r3, 100", body));
}

TEST_P(Control, RunsMoreCodeAndTensorsThanAnyCacheHolds) {
  constexpr int kTensors = 300;
  std::string tensors, memory, compute;
  for (int i = 0; i < kTensors; ++i) {
    tensors += fmt::format("output y{} f32[1, 4]\n", i);
    memory += fmt::format(
        "load x[{0}, :] to=f32@0 after=1 flow={1} send \n store y{0}[:, :] from=f32@16 recv \n", i, i % 7);
    compute += "add out=f32@16 a=f32@0 b=f32@0 rows=1 cols=4 recv send\n";
  }
  Rig rig(device(),
          fmt::format("arena_bytes 32 \n {} input x f32[{}, 4] \n core 0 \n memory \n {} compute 0 \n {}",
                      tensors, kTensors, memory, compute));
  rig.write("x", ramp(4 * kTensors));
  rig->run(2);
  for (int i = 0; i < kTensors; ++i) {
    EXPECT_EQ(rig.read(fmt::format("y{}", i)).back(), static_cast<float>(2 * (4 * i + 3))) << i;
  }
}

TEST_P(Control, TheExampleSquaresThePickedRows) {
  Rig rig(device(), parse_program(kExample, "example"));
  const Values x = ramp(8 * 16, -20);
  const Values keep{0, 1, 1, 0, 0, -5, 0, 1};
  rig.write("x", x);
  rig.write("keep", keep);
  rig->run(1);

  Values expected;
  for (size_t i = 0; i < x.size(); ++i) {
    if (keep[i / 16] != 0) expected.push_back(x[i] * x[i]);
  }
  expected.resize(x.size());
  EXPECT_EQ(rig.read("y"), expected);
}

}  // namespace
}  // namespace headrace
