#include "runtime/report.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "runtime/rig.h"

namespace headrace {
namespace {

class Report : public testing::Test {
 protected:
  static constexpr uint32_t kCores = 20;

  Report() { program_.cores.resize(kCores, program_.cores[0]); }

  UnitRecord& record(uint32_t core, uint32_t unit) { return records_[core * kUnitsPerCore + unit]; }
  std::string text() const { return describe(program_, Ending::kDeadline, records_); }

 private:
  Program program_ = program_of(R"(
    arena_bytes 16
    input x f32[1, 4]
    dependency ready signals=3
    core 0
    memory
      load x[:, :] to=f32@0 wait=ready send
    compute 0
      copy out=f32@0 a=f32@0 rows=1 cols=4 recv)");
  std::vector<UnitRecord> records_{size_t{kCores} * kUnitsPerCore};
};

TEST_F(Report, PutsCausesFirstAndGroupsCores) {
  record(0, kFirstComputeUnit) = {.reason = WaitReason::kOperand, .step = 4};
  for (const uint32_t core : {2, 3, 4, 5, 9}) {
    record(core, kFirstLoadUnit) = {.reason = WaitReason::kCounter, .step = 4, .seen = 2, .wanted = 3};
  }
  EXPECT_EQ(text(),
            "the program stalled: a wait passed its deadline\n"
            "  core 2, load unit 0, step 4, µop 0 `load x[0:1, 0:4] to=f32@0 wait=ready send`: "
            "waited for the dependency `ready`, which had 2 of 3 signals (likewise cores 3-5, 9)\n"
            "  core 0, compute stream 0, step 4, µop 0 `copy out=f32@0 a=f32@0 rows=1 cols=4 recv`: "
            "waited for an operand from the memory stream");
}

TEST_F(Report, StaysShortAndKeepsTheEarliestSteps) {
  for (uint32_t core = 0; core < kCores; ++core) {
    record(core, kControlUnit) = {.reason = WaitReason::kRoom, .step = kCores - core};
  }
  EXPECT_EQ(std::ranges::count(text(), '\n'), 9);
  EXPECT_THAT(text(), testing::HasSubstr("deadline\n  core 19, control unit, step 1,"));
  EXPECT_THAT(text(), testing::EndsWith("and 12 more"));
}

TEST_F(Report, TakesAUnitThatIsAtNoUop) {
  record(1, kFirstStoreUnit) = {.reason = WaitReason::kPreviousStep, .pc = 1, .step = 2};
  record(1, kFirstComputeUnit + 1) = {.reason = WaitReason::kLoop};
  EXPECT_THAT(text(),
              testing::HasSubstr("core 1, store unit 0, step 2: waited for the previous step to close"));
}

}  // namespace
}  // namespace headrace
