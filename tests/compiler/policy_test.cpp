// How each policy shares the machine.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "compiler/case.h"
#include "compiler/schedule.h"
#include "isa/text.h"
#include "ops/elementwise/op.h"
#include "ops/general/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"
#include "ops/softmax/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;
using enum Policy;
using testing::ContainsRegex, testing::HasSubstr, testing::Not, testing::ThrowsMessage;

/// A graph of independent jobs.
struct Jobs : Case {
  Value product(const std::string& name, Value x, uint32_t cols) {
    const uint32_t k = graph[x].shape.cols;
    return graph.named(
        name, ops::matmul(graph, x, random(kBf16, cols, k, 1 / std::sqrt(static_cast<float>(k))), kBf16));
  }
  Jobs& gemm(const std::string& name, uint32_t m, uint32_t n, uint32_t k) {
    output(product(name, random(kBf16, m, k), n));
    return *this;
  }
  Jobs& softmax(uint32_t rows, uint32_t cols) {
    output(graph.named("softmax", ops::softmax(graph, random(kBf16, rows, cols, 3), kBf16)));
    return *this;
  }
  Jobs& chain(uint32_t rows) {
    const Value scores = product("scores", random(kBf16, rows, 72), 264);
    output(product("mixed", graph.named("shares", ops::softmax(graph, scores, kBf16)), 40));
    return *this;
  }

  Program compiled(uint32_t cores, const std::string& rewrites, CompileReport* report = nullptr) const {
    return Schedule("headrace-schedule 2\n" + rewrites, "s")
        .compile(graph, Machine::hopper(cores), {}, report);
  }
};

std::set<uint32_t> cores_with(const Program& program, Opcode opcode, uint32_t stream = 0) {
  std::set<uint32_t> cores;
  for (uint32_t core = 0; core < program.cores.size(); ++core) {
    if (std::ranges::count(program.cores[core].compute.at(stream), opcode, &Uop::opcode) != 0)
      cores.insert(core);
  }
  return cores;
}

class Policies : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Policies);

TEST(Softmax, SharesOutEachRow) {
  Case c;
  const Value x = c.random(kF32, 1, 3);
  c.data(x) = {1000, 1000 + std::log(3.0F), -INFINITY};
  c.graph.output("y", ops::softmax(c.graph, x, kF32));
  EXPECT_THAT(c.evaluated().at("y"),
              testing::Pointwise(testing::FloatNear(1e-4F), std::array{0.25F, 0.75F, 0.0F}));
}

TEST_P(Policies, SoftmaxTakesAnyShape) {
  for (const auto& [rows, cols] : {std::pair{1U, 1U}, {1, 4099}, {3, 130}, {20, 1025}, {900, 77}}) {
    SCOPED_TRACE(cols);
    Case c(cols);
    c.output(ops::softmax(c.graph, c.random(kF32, rows, cols, 4), kF32));
    c.expect_match(device(), device().machine(), kFloatTolerance);
  }
}

// A chain rounds to bf16 three times, and independent errors add in quadrature to less than twice one.
TEST_P(Policies, AllGiveTheEvaluatorsResult) {
  for (const Jobs& jobs : {Jobs().gemm("gemm", 250, 380, 200).softmax(700, 520),
                           Jobs().chain(300).gemm("stream", 2, 900, 1100).softmax(70, 64)}) {
    for (const char* rewrites : {"policy auto", "policy stages", "policy pair", "policy shares",
                                 "policy queues", "claim softmax\nlongest 2000"}) {
      SCOPED_TRACE(rewrites);
      jobs.expect_match(device(), jobs.compiled(std::min(device().machine().cores, 6U), rewrites),
                        2 * kBf16Tolerance, 2);
    }
  }
}

TEST_P(Policies, ClaimingChangesNoBit) {
  const Jobs jobs = Jobs().chain(on_gpu() ? 3000 : 260).softmax(on_gpu() ? 9000 : 300, 1024);
  const uint32_t cores = device().machine().cores;
  const Program claimed = jobs.compiled(cores, "claim scores\nclaim shares\nclaim mixed\nclaim softmax");
  EXPECT_EQ(claimed.pools(), 1);
  const HostTensors expected = jobs.run(device(), jobs.compiled(cores, "policy queues"));
  for (const uint32_t steps : {1, 2, on_gpu() ? 2000 : 3})
    EXPECT_TRUE(jobs.run(device(), claimed, steps) == expected);
}

TEST(Pair, SplitsTheCoresForUnlikeJobsAndHalvesThemForLikeOnes) {
  const Program unlike = Jobs().gemm("a", 512, 256, 64).softmax(400, 512).compiled(4, "policy pair");
  EXPECT_EQ(cores_with(unlike, opcode_of("matmul")).size(), 4);
  EXPECT_EQ(cores_with(unlike, opcode_of("softmax"), kVectorStream).size(), 4);
  EXPECT_EQ(unlike.cluster, 2);

  const Program like = Jobs().gemm("a", 512, 256, 64).gemm("b", 1, 512, 512).compiled(4, "policy pair");
  EXPECT_EQ(cores_with(like, opcode_of("matmul")), (std::set{0U, 1U}));
  EXPECT_EQ(cores_with(like, opcode_of("matvec")), (std::set{2U, 3U}));
}

TEST(Shares, GiveTheLargerJobMoreCores) {
  const Jobs jobs = Jobs().gemm("a", 1536, 1024, 512).gemm("b", 1, 2048, 512);
  CompileReport fixed, searched;
  jobs.compiled(16, "policy pair", &fixed);
  const Program program = jobs.compiled(16, "policy shares", &searched);
  EXPECT_GT(cores_with(program, opcode_of("matmul")).size(), 8);
  EXPECT_LT(searched.timetable_ns, fixed.timetable_ns);
  EXPECT_THAT(searched.explanation, HasSubstr("Policy: shares, cores 1"));
}

TEST(Auto, TakesThePolicyWithTheShortestTimetableAndExplainsIt) {
  const Jobs jobs = Jobs().gemm("a", 1536, 1024, 512).softmax(2000, 1024);
  CompileReport unlike, shares, queues, lone;
  jobs.compiled(16, "policy shares", &shares);
  jobs.compiled(16, "policy queues", &queues);
  jobs.compiled(16, "policy auto", &unlike);
  ASSERT_LT(shares.timetable_ns, queues.timetable_ns);
  EXPECT_EQ(unlike.timetable_ns, shares.timetable_ns);
  EXPECT_THAT(unlike.explanation, HasSubstr("Policy: shares"));
  EXPECT_THAT(unlike.explanation, ContainsRegex("policy shares, by the timetable +[0-9.]+ +taken"));
  EXPECT_THAT(unlike.explanation, ContainsRegex("policy queues, by the timetable +[0-9.]+\n"));

  Jobs().gemm("a", 1536, 1024, 512).compiled(16, "policy auto", &lone);
  EXPECT_THAT(lone.explanation, Not(HasSubstr("timetable")));
}

TEST(Queues, HaveACounterForEachBand) {
  const Jobs jobs = Jobs().chain(384);
  EXPECT_THAT(to_text(jobs.compiled(2, "policy queues")),
              ContainsRegex("dependency shares.written2 signals="));
  EXPECT_THAT(to_text(jobs.compiled(2, "policy stages")), Not(HasSubstr("written2")));
}

TEST(Queues, TakeEfficientTilesOnlyOnceAWaveFillsTheMachine) {
  const Jobs jobs = Jobs().gemm("a", 256, 256, 1024).gemm("b", 256, 256, 1024);
  EXPECT_THAT(to_text(jobs.compiled(8, "policy queues")), Not(HasSubstr("cols=256 k=")));
  EXPECT_THAT(to_text(jobs.compiled(4, "policy queues")), Not(HasSubstr("cols=128 k=")));
}

TEST(Ready, LeavesPredictableTasksPlacedAndPutsShortJobsFirst) {
  const Jobs jobs = Jobs().gemm("long", 1, 4096, 1024).gemm("short", 1, 64, 64);
  EXPECT_TRUE(jobs.compiled(4, "policy ready").tasks.empty());
  const Program whole = jobs.compiled(4, "claim long\nclaim short"),
                cut = jobs.compiled(4, "claim long\nclaim short\nlongest 5000");
  EXPECT_EQ(whole.tasks.front().compute[0].front().as<ops::Matvec>().k, 64);
  EXPECT_GT(cut.tasks.size(), 4 * whole.tasks.size());
}

TEST(Longest, StopsCuttingWhereATasksFixedCostTakesOver) {
  const Jobs jobs = Jobs().gemm("long", 1, 4096, 64);
  const size_t tasks = jobs.compiled(4, "claim long\nlongest 1").tasks.size();
  EXPECT_GT(tasks, 4);
  EXPECT_LE(tasks, 4096 / 32);  // the least strips have 8 columns
}

TEST(Tasks, StateTheirNeedsAndTheirResultsLifetimes) {
  CompileReport report{.dump_after = "place"};
  Jobs().chain(128).compiled(1, "policy stages", &report);
  EXPECT_THAT(report.dump,
              ContainsRegex("scores[^\n]*needs [1-9][0-9]* ns of matrix, 0 of vector and [1-9]"));
  EXPECT_THAT(report.dump, ContainsRegex("shares[^\n]*needs 0 ns of matrix, [1-9]"));
  EXPECT_THAT(report.dump, ContainsRegex("scores lives from 0 to [1-9]"));
}

TEST(Tasks, PayForEachRowThatIsCopiedAndForAllOfAnOperatorsBytes) {
  Graph g;
  g.output("y", ops::transpose(g, g.input("x", {.rows = 192, .cols = 64})));  // one task, of 24 KiB each way
  const auto timetable_ns = [&](double per_row, double per_kib) {
    CompileOptions options;
    options.costs.handoff[2] = per_row;
    options.costs.of("apply")[1] = per_kib;
    CompileReport report;
    compile(g, Machine::hopper(1), options, &report);
    return report.timetable_ns;
  };
  EXPECT_NEAR(timetable_ns(50, 100) - timetable_ns(0, 100), (192 + 64) * 50, 1);
  EXPECT_NEAR(timetable_ns(0, 200) - timetable_ns(0, 100), 48 * 100, 1);
}

TEST(PolicyRewrites, AreRefusedWithTheirReason) {
  Jobs jobs = Jobs().gemm("a", 1, 64, 64);
  const auto refusal = [&](const char* rewrites, const char* cause) {
    EXPECT_THAT([&] { jobs.compiled(2, rewrites); }, ThrowsMessage<InputError>(HasSubstr(cause)));
  };
  refusal("policy eager", "the policies are auto, stages");
  refusal("longest 0", "from 1 on");
  refusal("policy pair\nclaim a", "only the policy `ready`");
  jobs.output(Value{2});
  refusal("claim a", "`a` cannot be claimed");

  Machine machine = Machine::hopper(2);
  machine.streams = 2;
  EXPECT_THAT([&] { compile(jobs.graph, machine, {.policy = kPair}); },
              ThrowsMessage<InputError>(HasSubstr("one stream")));
}

}  // namespace
}  // namespace headrace
