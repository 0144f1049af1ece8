// The passes that decide which loads wait, and for what: flows, prune and slots.
#include <fmt/format.h>

#include <set>

#include "check/edited.h"
#include "compiler/compile.h"
#include "compiler/passes.h"
#include "ops/elementwise/op.h"
#include "ops/matvec/op.h"

namespace headrace::compiler {
namespace {

using enum DType;
using testing::ElementsAre;

/// Core 0's last task needs two results of other cores, and weights, which wait for nothing.
class Flows : public testing::Test {
 protected:
  Flows() {
    const auto product = [&](const std::string& name, Value x, DType result) {
      const Value weights = graph_.input(name + "_weight", {.rows = 64, .cols = 64});
      return graph_.named(name, ops::matvec(graph_, x, weights, result));
    };
    const Value x = graph_.input("x", {.cols = 64});
    const Value a = product("a", x, kBf16), b = product("b", x, kF32);
    graph_.output("y", ops::add(graph_, product("c", a, kF32), b, kF32));
  }

  /// How many load units core 0 uses for these tensors.
  size_t units_of(const std::set<std::string>& names) const {
    const Program program = compile(graph_, Machine::hopper(4), options_);
    std::set<uint32_t> units;
    for (const Uop& uop : program.cores[0].memory) {
      if (uop.kind() == UopKind::kLoad && names.contains(program.tensors[uop.memory.tensor].name))
        units.insert(uop.memory.flow % kLoadUnits);
    }
    return units.size();
  }

  CompileOptions options_{.pinned = {{"b", {.path = Path::kGlobal}}}, .refine = false};

 private:
  Graph graph_;
};

TEST_F(Flows, AreOneForEachIndependentChain) {
  for (const bool handoffs : {false, true}) {
    options_.handoffs = handoffs;
    EXPECT_EQ(units_of({"a", "b", "c_weight"}), 3);
    EXPECT_EQ(units_of({"a_weight", "b_weight", "c_weight"}), 1);
  }
}

TEST_F(Flows, SwitchedOffLeaveOneForAllThatWait) {
  options_.flows = false;
  EXPECT_EQ(units_of({"a", "b"}), 1);
  EXPECT_EQ(units_of({"a", "b", "c_weight"}), 2);
}

TEST_F(Flows, WithoutOverlapPutTilesBehindTheirTasksOperands) {
  options_.overlap = false;
  EXPECT_EQ(units_of({"a", "b", "c_weight"}), 2);
  options_.flows = false;
  EXPECT_EQ(units_of({"a", "b", "c_weight"}), 1);
}

/// Core 2 needs a and b, and b is made from a.
constexpr std::string_view kTriangle = R"(headrace-program 2
arena_bytes 64
input x f32[1, 4]
scratch a f32[1, 4]
scratch b f32[1, 4]
output y f32[1, 4]
dependency has_a
dependency has_b
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  store a[:, :] from=f32@16 signal=has_a recv
compute 0
  copy out=f32@16 a=f32@0 rows=1 cols=4 recv send
core 1
memory
  load a[:, :] to=f32@0 wait=has_a after=1 send
  store b[:, :] from=f32@16 signal=has_b recv
compute 0
  copy out=f32@16 a=f32@0 rows=1 cols=4 recv send
core 2
memory
  load b[:, :] to=f32@0 wait=has_b after=1 flow=1 send
  load a[:, :] to=f32@16 wait=has_a after=1 flow=1 send
  store y[:, :] from=f32@32 recv
compute 0
  add out=f32@32 a=f32@0 b=f32@16 rows=1 cols=4 recv=2 send
)";

/// Prunes a program whose cores have one task each.
Pruned prune_cores(Program& program) {
  std::vector<Task> tasks;
  std::vector<TaskCode> codes;
  for (uint32_t core = 0; core < program.cores.size(); ++core) {
    tasks.push_back({.core = core});
    codes.push_back({.memory = program.cores[core].memory});
  }
  const Pruned pruned = prune(tasks, program, codes);
  for (size_t core = 0; core < codes.size(); ++core) program.cores[core].memory = codes[core].memory;
  return pruned;
}

std::string after_pruning(const std::string& text) {
  Program program = parse_program(text, "p");
  prune_cores(program);
  return to_text(program);
}

std::string printed(const std::string& text) { return to_text(parse_program(text, "p")); }

TEST(Prune, DropsAWaitThatFollowsFromAnotherCoresWait) {
  Program program = parse_program(kTriangle, "p");
  const Pruned pruned = prune_cores(program);
  EXPECT_EQ(to_text(program), printed(edited(kTriangle, {{"f32@16 wait=has_a after=1", "f32@16"}})));
  EXPECT_EQ(verdict(to_text(program)), "passes");
  EXPECT_EQ(pruned.counters, 3);
  EXPECT_EQ(pruned.counters_by_transitivity, 1);
  EXPECT_EQ(pruned.counters_by_order, 0);
  EXPECT_EQ(pruned.places_by_order, 1);
}

TEST(Prune, KeepsTheWaitOnAnotherUnit) {
  const std::string text = edited(kTriangle, {{"has_a after=1 flow=1", "has_a after=1 flow=2"}});
  EXPECT_EQ(after_pruning(text), printed(text));
  EXPECT_THAT(verdict(text, {{"f32@16 wait=has_a", "f32@16"}}), breaks("race"));
}

TEST(Prune, KeepsTheWaitIfTheOtherCoreDidNotMakeIt) {
  const std::string text = edited(kTriangle, {{"a[:, :] to=f32@0 wait=has_a", "x[:, :] to=f32@0"},
                                              {"has_a after=1 flow=1", "has_a flow=1"}});
  EXPECT_EQ(after_pruning(text), printed(text));
  EXPECT_THAT(verdict(text, {{"f32@16 wait=has_a", "f32@16"}}), breaks("race"));
}

TEST(Prune, FindsSuchAWaitInACompiledGraph) {
  // Only one core has a share of the narrow product, so the others first need `early` for the final sum.
  Graph g;
  const auto product = [&](Value x, uint32_t cols) {
    const Layout weights{.rows = cols, .cols = g[x].shape.cols};
    return ops::matvec(g, x, g.input(fmt::format("w{}", g.tensors().size()), weights), kBf16);
  };
  const Value early = product(g.input("x", {.cols = 64}), 64), narrow = product(early, 8);
  g.output("y", ops::add(g, product(product(product(narrow, 64), 64), 64), early, kBf16));
  CompileReport report;
  const Program program =
      compile(g, Machine::hopper(4), {.check = false, .refine = false, .handoffs = false}, &report);
  EXPECT_THAT(report.explanation, testing::ContainsRegex(", [1-9][0-9]* by transitivity"));
  EXPECT_EQ(verdict(to_text(program)), "passes");
}

/// Stream 1 needs what stream 0 makes of eight tiles. All its µops, with `tiles` of its own, are parked ahead
/// of those.
std::string parked(uint32_t tiles) {
  return fmt::format(R"(headrace-program 2
slots 4
streams 2
arena_bytes 16384
in_flight_bytes 16384
input x bf16[1, 64]
input first bf16[64, 64] tile=8x64
input second bf16[{0}, 64] tile=8x64
handoff h bf16[1, 64] copies=2
output y bf16[1, {0}]
core 0
memory
  load x[:, :] to=bf16@0 after=1 flow=1 send
  load.handoff h[:, :] to=bf16@8192 after=1 flow=3 stream=1 send
  load.tiles second[:, :] block=8 stream=1 send
  store y[:, :] from=bf16@8320 stream=1 recv
  load.tiles first[:, :] block=8 send
  store.handoff h[:, :] from=bf16@128 recv
compute 0
  matvec out=bf16@128 x=bf16@0 scratch=f32@256 rows=1 cols=64 k=64 block=8 recv send
compute 1
  matvec out=bf16@8320 x=bf16@8192 scratch=f32@8448 rows=1 cols={0} k=64 block=8 recv send
)",
                     8 * tiles);
}

/// Takes the streams apart, as tasks of two stages, and has the pass merge them.
Program merged(const std::string& text) {
  Program program = parse_program(text, "p");
  std::vector<Uop>& memory = program.cores[0].memory;
  std::vector<TaskCode> codes{{}, {.stage = 1, .stream = 1}};
  for (const Uop& uop : memory) codes[uop.stream].memory.push_back(uop);
  const std::vector<Section> sections = order_for_slots(codes, program, {.streams = 2});
  memory.clear();
  for (const std::vector<Uop>& piece : sections[0]) memory.insert(memory.end(), piece.begin(), piece.end());
  return program;
}

std::vector<std::string> order_of(const Program& program) {
  std::vector<std::string> names;
  for (const Uop& uop : program.cores[0].memory) names.push_back(program.tensors[uop.memory.tensor].name);
  return names;
}

TEST(Slots, LetAShortRunOfALaterStagePassALongOne) {
  const Program program = merged(parked(2));
  EXPECT_THAT(order_of(program), ElementsAre("x", "h", "second", "y", "first", "h"));
  EXPECT_EQ(verdict(to_text(program)), "passes");
}

TEST(Slots, PutTheEarlierStagesStoreAheadOfARunThatWouldOverAllocate) {
  for (const uint32_t tiles : {4, 7}) {
    EXPECT_THAT(verdict(parked(tiles)), breaks("deadlock"));
    const Program program = merged(parked(tiles));
    EXPECT_THAT(order_of(program), ElementsAre("x", "h", "first", "h", "second", "y"));
    EXPECT_EQ(verdict(to_text(program)), "passes");
  }
}

}  // namespace
}  // namespace headrace::compiler
