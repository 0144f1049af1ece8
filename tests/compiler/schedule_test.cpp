// What each rewrite does to a program, and what is said of one that cannot be done.
#include "compiler/schedule.h"

#include <gmock/gmock.h>

#include <array>

#include "compiler/case.h"
#include "headrace/error.h"
#include "isa/text.h"
#include "ops/elementwise/op.h"
#include "ops/matmul/op.h"
#include "runtime/cpu/device.h"

namespace headrace {
namespace {

using enum DType;
using testing::AllOf, testing::ElementsAre, testing::HasSubstr, testing::Not;

class Schedules : public testing::Test {
 protected:
  Schedules() {
    const Value x = case_.graph.named("x", case_.random(kBf16, 256, 512)),
                w = case_.random(kBf16, 512, 512, 0.05F);
    const Value c = case_.graph.named("c", ops::matmul(case_.graph, x, w, kF32));
    const Value sum = case_.graph.named("sum", ops::add(case_.graph, c, x, kF32));
    const Value square = case_.graph.named("square", ops::mul(case_.graph, sum, sum, kF32));
    case_.output(case_.graph.named("y", ops::cast(case_.graph, square, kBf16)));
  }

  Program compiled(const std::vector<std::string>& rewrites) const {
    return Schedule(Schedule::text_of(rewrites), "s").compile(case_.graph, machine_, {});
  }

  std::string text_after(const std::vector<std::string>& rewrites) const {
    return to_text(compiled(rewrites));
  }

  /// The core and the corner of each product's task, in each core's order.
  std::vector<std::array<uint32_t, 3>> tasks_after(const std::vector<std::string>& rewrites) const {
    std::vector<std::array<uint32_t, 3>> tasks;
    const Program program = compiled(rewrites);
    for (uint32_t core = 0; core < program.cores.size(); ++core) {
      for (const Uop& uop : program.cores[core].memory) {
        if (uop.opcode == Opcode::kStoreTiles) tasks.push_back({core, uop.memory.row, uop.memory.col});
      }
    }
    return tasks;
  }

  void expect_refusal(const std::vector<std::string>& rewrites, const std::string& start,
                      const std::string& reason) const {
    EXPECT_THAT([&] { compiled(rewrites); },
                testing::ThrowsMessage<InputError>(AllOf(testing::StartsWith(start), HasSubstr(reason))));
  }

  Case case_;
  Machine machine_ = Machine::hopper(4);
};

TEST_F(Schedules, SetTheTileTheCutAndTheDepth) {
  EXPECT_THAT(text_after({"split c 128x128"}), HasSubstr("matmul rows=128 cols=128 k=512"));
  EXPECT_THAT(text_after({"split c 128x256"}), HasSubstr("matmul rows=128 cols=256 k=512"));
  EXPECT_THAT(text_after({"split_k c 2"}), AllOf(HasSubstr("from=256"), Not(HasSubstr(" k=512"))));
  EXPECT_THAT(text_after({"pipeline c 2"}), HasSubstr(" async hold"));
  EXPECT_THAT(text_after({"split c 128x128", "pipeline c 1"}), Not(HasSubstr(" async")));
  EXPECT_EQ(compiled({"slots 7"}).slots, 7);
}

TEST_F(Schedules, SetThePlacesAndTheOrder) {
  using Task = std::array<uint32_t, 3>;
  EXPECT_THAT(tasks_after({"split c 128x256", "place c 3:4", "reorder c 1"}),
              ElementsAre(Task{3, 128, 0}, Task{3, 128, 256}, Task{3, 0, 0}, Task{3, 0, 256}));
  EXPECT_THAT(tasks_after({"split c 128x256", "place c 1:2", "reorder c 2"}),
              ElementsAre(Task{1, 128, 0}, Task{1, 0, 0}, Task{1, 128, 256}, Task{1, 0, 256}));
  EXPECT_THAT(text_after({"multicast c"}), AllOf(HasSubstr("cluster 2"), HasSubstr("load.multicast t1[")));
  EXPECT_THAT(text_after({"multicast c", "reorder c 1"}), HasSubstr("load.multicast t0["));
  EXPECT_THAT(text_after({"multicast c off"}), Not(HasSubstr("cluster")));
}

TEST_F(Schedules, SetThePaths) {
  EXPECT_THAT(text_after({"fuse c", "stage x"}), HasSubstr(" adds "));
  EXPECT_THAT(text_after({"store c"}), AllOf(HasSubstr("scratch c "), Not(HasSubstr(" adds "))));
  EXPECT_THAT(text_after({"store square"}), HasSubstr("scratch square "));
  EXPECT_THAT(text_after({"fuse square"}), Not(HasSubstr("scratch square ")));
}

TEST_F(Schedules, LeaveTheMeaningAlone) {
  const auto device = open_adversarial_device(machine_, 1);
  case_.expect_match(*device,
                     compiled({"split_k c 2", "pipeline c 2", "slots 6", "place c 0:2", "store square"}),
                     kBf16Tolerance);
}

TEST_F(Schedules, AreRefusedWithTheRewriteAndTheReason) {
  expect_refusal({"reorder c 2", "split c 128x192", "slots 8"}, "s:3: `split c 128x192`: ", R"("128x256")");
  expect_refusal({"split_k c 4"}, "s:2: `split_k c 4`: ", "parts along K of {1, 2}");
  expect_refusal({"split sum 8x8"}, "s:2: `split sum 8x8`: ", "`sum` (add) cannot be cut");
  expect_refusal({"slots 1", "pipeline c 3", "slots 8"}, "s:3: `pipeline c 3`: ", "depths of {1, 2}");
  expect_refusal({"slots 14"}, "s:2: `slots 14`: ", "14 slots do not fit");
  expect_refusal({"split c 128x256", "slots 5", "pipeline c 2"},
                 "s:4: `pipeline c 2`: ", "holds 6 tiles at once");
  expect_refusal({"place c 2:9"}, "s:2: `place c 2:9`: ", "cores 2:9, of 4");
  expect_refusal({"place c 0:1", "multicast c"}, "s:3: `multicast c`: ", "no two cores");
  expect_refusal({"multicast square"}, "s:2: `multicast square`: ", "tensor cores");
  expect_refusal({"fuse square", "place square 0:1"}, "s:3: `place square 0:1`: ", "no tasks of its own");
  expect_refusal({"fuse sum"}, "s:2: `fuse sum`: ", "as tiles");
  expect_refusal({"stage square"}, "s:2: `stage square`: ", "nothing that uses it takes tiles");
  expect_refusal({"fuse nothing"}, "s:2: `fuse nothing`: ", "its nodes are c, square, sum");
  machine_.cluster = 1;
  expect_refusal({"multicast c"}, "s:2: `multicast c`: ", "no clusters");
}

TEST(ScheduleText, AllowsCommentsAndRefusesNonsense) {
  EXPECT_EQ(Schedule("\xEF\xBB\xBF"
                     "headrace-schedule 1\r\n\r\n  slots 4  # few\r\n",
                     "s")
                .applied_to({})
                .slots,
            4);
  EXPECT_EQ(Schedule("headrace-schedule 1\r# few\rslots 4\r", "s").applied_to({}).slots, 4);
  const std::vector<std::pair<std::string, std::string>> wrong{
      {"", "s:1: expected `headrace-schedule 2`"},
      {"headrace-schedule 3", "s:1: this is a version 3 schedule"},
      {Schedule::text_of({"unroll c"}), "s:2: there is no rewrite `unroll`"},
      {Schedule::text_of({"", "slots 0"}), "s:3: expected a number from 1 on"},
      {Schedule::text_of({"place c 3:3"}), "s:2: the range 3:3 is empty"},
      {Schedule::text_of({"multicast c now"}), "s:2: expected the end of the line"},
  };
  for (const auto& entry : wrong)
    EXPECT_THAT([&] { Schedule(entry.first, "s"); },
                testing::ThrowsMessage<InputError>(HasSubstr(entry.second)));
}

}  // namespace
}  // namespace headrace
