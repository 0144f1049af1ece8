// The adversarial device must break a program that lacks a wait, and never one that has them all.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "headrace/error.h"
#include "isa/text.h"
#include "runtime/cpu/device.h"

namespace headrace {
namespace {

constexpr uint32_t kSeeds = 200;
constexpr std::string_view kHeader = R"(headrace-program 1
arena_bytes 256
input x f32[2, 8]
output y f32[2, 8]
)";

std::string replaced(std::string text, std::string_view part, std::string_view with = "") {
  return text.replace(text.find(part), part.size(), with);
}

std::vector<float> counting() {
  std::vector<float> values(16);
  std::iota(values.begin(), values.end(), 1.0F);
  return values;
}

/// Every program here copies x to y.
std::vector<float> run(const std::string& body, uint64_t seed) {
  const Program program = parse_program(std::string(kHeader) + body, "test");
  const auto device = open_adversarial_device(Machine::hopper(2), seed);
  const Bindings bindings{{"x", device->allocate(program.tensors[0].layout, Residence::kDevice)},
                          {"y", device->allocate(program.tensors[1].layout, Residence::kDevice)}};
  std::vector<float> values = counting();
  bindings.at("x")->write(0, std::as_bytes(std::span(values)));
  // With a deadline this long, a stall that only the clock could find would hang the test.
  device->load(program, bindings, {.deadline = std::chrono::hours(24)})->run(1);
  bindings.at("y")->read(0, std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<bool> failures_by_seed(const std::string& body) {
  std::vector<bool> failures(kSeeds);
  for (uint32_t seed = 0; seed < kSeeds; ++seed) failures[seed] = run(body, seed) != counting();
  return failures;
}

/// A tenth of the seeds must show the race, so that a test with a few dozen of them is sure to.
void expect_needed(const std::string& body, std::string_view part, std::string_view without = "") {
  EXPECT_EQ(std::ranges::count(failures_by_seed(body), true), 0);
  EXPECT_GE(std::ranges::count(failures_by_seed(replaced(body, part, without)), true), kSeeds / 10) << part;
}

constexpr const char* kThroughScratch = R"(scratch t f32[2, 8]
dependency written
core 0
memory
  load x[0:2, 0:8] to=f32@0/32 send
  store t[0:2, 0:8] from=f32@64/32 signal=written recv
compute 0
  copy out=f32@64/32 a=f32@0/32 rows=2 cols=8 recv send
core 1
memory
  load t[0:2, 0:8] to=f32@0/32 wait=written send
  store y[0:2, 0:8] from=f32@64/32 recv
compute 0
  copy out=f32@64/32 a=f32@0/32 rows=2 cols=8 recv=1 send
)";

TEST(Adversary, ExposesAMissingWait) { expect_needed(kThroughScratch, " wait=written"); }

TEST(Adversary, ExposesAStoreWithoutRecv) {
  expect_needed(kThroughScratch, "signal=written recv", "signal=written");
}

TEST(Adversary, ExposesAComputeWithoutRecv) { expect_needed(kThroughScratch, " recv=1"); }

TEST(Adversary, ExposesAMissingAfter) {
  constexpr const char* kReusedPlace = R"(core 0
memory
  load x[0:1, 0:8] to=f32@0 send
  store y[0:1, 0:8] from=f32@64 recv
  load x[1:2, 0:8] to=f32@0 after=1 send
  store y[1:2, 0:8] from=f32@96 recv
compute 0
  copy out=f32@64 a=f32@0 rows=1 cols=8 recv send
  copy out=f32@96 a=f32@0 rows=1 cols=8 recv send
)";
  expect_needed(kReusedPlace, " after=1");
}

TEST(Adversary, ExposesADependencyThatCountsTooFewSignals) {
  const std::string two_stores =
      replaced(replaced(kThroughScratch, "dependency written", "dependency written signals=2"),
               "store t[0:2, 0:8] from=f32@64/32 signal=written recv",
               "store t[0:1, 0:8] from=f32@64 signal=written recv\n"
               "store t[1:2, 0:8] from=f32@96 signal=written");
  expect_needed(two_stores, " signals=2");
}

TEST(Adversary, ExposesALiveValueInAHandlersScratch) {
  constexpr const char* kNormBeside = R"(core 0
memory
  load x[0:2, 0:8] to=f32@0/32 send
  store y[0:2, 0:8] from=f32@0/32 recv
compute 0
  rms_norm out=f32@64 x=f32@0 weight=f32@0 scratch=f32@128 rows=1 cols=8 group=8 eps=1 recv send
)";
  expect_needed(kNormBeside, "scratch=f32@128", "scratch=f32@32");
}

TEST(Adversary, FollowsItsSeed) {
  const std::string racy = replaced(kThroughScratch, " wait=written");
  const std::vector<bool> failures = failures_by_seed(racy);
  EXPECT_THAT(failures, testing::Contains(false));
  EXPECT_EQ(failures_by_seed(racy), failures);
}

TEST(Adversary, ReportsADeadlockWithoutWaitingForTheDeadline) {
  EXPECT_THAT([] { run(replaced(kThroughScratch, " signal=written"), 0); },
              testing::ThrowsMessage<DeviceError>(testing::HasSubstr("`written`, which had 0 of 1")));
}

}  // namespace
}  // namespace headrace
