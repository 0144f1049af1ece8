// Operators that have several results, and a state that they update in place.
#include <gmock/gmock.h>

#include "check/edited.h"
#include "check/mutants.h"
#include "compiler/case.h"
#include "graph/op.h"
#include "headrace/graph.h"
#include "operators/loaded.h"
#include "ops/apply/op.h"
#include "ops/elementwise/op.h"
#include "ops/general/op.h"
#include "ops/matvec/op.h"
#include "ops/softmax/op.h"
#include "runtime/conformance.h"
#include "runtime/cpu/device.h"

namespace headrace {
namespace {

using enum DType;

std::vector<Value> delta_rule(Case& c, Value state, Value v, bool is_streamed = false) {
  const uint32_t heads = c.graph[v].shape.rows;
  const std::vector inputs{state, c.random(kF32, heads, 8), c.random(kF32, heads, 8, 0.25F), v};
  return ops::results_of(
      c.graph, ops::apply(c.graph, "delta_rule", inputs, {{"decay", 0.75}, {"streams", is_streamed}},
                          c.graph[state].shape.dtype));
}

/// Layers whose states are the planes of one tensor. Both results of each go through the same operator.
Case recurrence(uint64_t seed, uint32_t heads, uint32_t values, uint32_t layers) {
  Case c(seed);
  Graph& g = c.graph;
  const TensorId states =
      c.random_tensor({.dtype = kF32, .planes = layers, .rows = heads, .cols = 8 * values});
  Value x = c.random(kF32, heads, values);
  for (uint32_t layer = 0; layer < layers; ++layer) {
    const std::vector<Value> results = delta_rule(c, g.plane(states, layer), x, seed % 2 == 1);
    const Value o = ops::unary(g, "tanh", results[0], kF32), error = ops::unary(g, "tanh", results[1], kF32);
    x = ops::add(g, ops::add(g, results[1], error, kF32), ops::add(g, results[1], o, kF32), kF32);
    if (layer == 0) c.output(results[1]);
  }
  c.output(x);
  return c;
}

auto throws(const std::string& message) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(message));
}

class Update : public SampleTest {};
HEADRACE_ON_EVERY_DEVICE(Update);

TEST_P(Update, ARecurrenceMatchesTheReferenceOverSeveralSteps) {
  std::mt19937 random(1);
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const uint32_t heads = 1 + random() % 70, values = 8 * (1 + random() % 20);
    const Case c = recurrence(seed, heads, values, 1 + seed % 3);
    const Program program = compile(c.graph, device().machine());
    EXPECT_EQ(parse_program(to_text(program), "p"), program);
    c.expect_match(device(), program, kFloatTolerance, 3);
  }
}

TEST_P(Update, AResultCanBeStreamedOrLeftUnused) {
  Case c;
  const Value error = delta_rule(c, c.random(kBf16, 16, 512), c.random(kF32, 16, 64))[1];
  c.output(ops::matvec(c.graph, c.random(kBf16, 2, 64), error, kF32));
  c.output(ops::softmax(c.graph, error, kF32));
  delta_rule(c, c.random(kF32, 3, 64), c.random(kF32, 3, 8));
  c.expect_match(device(), device().machine(), kBf16Tolerance, 2);
}

TEST_P(Update, ResultsThatStayInTheArenaAreNotOverwritten) {
  for (const uint32_t rows : {1, 7, 100}) {
    Case c;
    Graph& g = c.graph;
    const Value x = c.random(kF32, rows, 85);
    Op split = *g[ops::mul(g, x, x, kF32)].op;
    split.results = {40, 40, 5};
    const std::vector<Value> results = ops::results_of(g, g.add(split, {x, x}, g[x].shape));
    c.output(ops::mul(g, ops::add(g, results[0], results[1], kF32), results[0], kF32));
    c.output(ops::softmax(g, results[2], kF32));
    c.output(results[2]);
    c.expect_match(device(), device().machine(), kFloatTolerance);
  }
}

TEST_P(Update, TheHandlersConform) {
  const std::vector<Shape> inputs{{kF32, 5, 128}, {kF32, 5, 8}, {kBf16, 5, 8}, {kF32, 5, 16}};
  for (const double is_streamed : {0, 1})
    EXPECT_EQ(find_nonconformance(device(), {"delta_rule", inputs, {{"streams", is_streamed}}}),
              std::nullopt);
}

class Updates : public testing::Test {
 protected:
  void SetUp() override { graph::load_operators(samples_path()); }
};

TEST_F(Updates, NothingElseMayUseTheState) {
  Case c;
  const Value read = c.random(kF32, 2, 64), updated = c.random(kF32, 2, 64), v = c.random(kF32, 2, 8);
  const Value computed = ops::unary(c.graph, "relu", read, kF32);
  delta_rule(c, updated, v);
  EXPECT_THAT([&] { delta_rule(c, read, v); }, throws("expected a state that nothing else reads"));
  EXPECT_THAT([&] { delta_rule(c, computed, v); }, throws("expected a state that nothing else reads"));
  EXPECT_THAT([&] { ops::unary(c.graph, "relu", updated, kF32); }, throws("is used after its update"));
  EXPECT_THAT([&] { delta_rule(c, c.random(kF32, 2, 16), c.random(kF32, 2, 2)); }, throws("have 4 columns"));
  EXPECT_THAT([&] { delta_rule(c, c.random(kF32, 2, 32), c.random(kF32, 2, 4)); }, throws("multiple of 8"));
}

TEST_F(Updates, AProgramKeepsOneCopyOfTheState) {
  const graph::Shape row{graph::DType::kF32, 1, 8}, square{graph::DType::kF32, 1, 64};
  graph::Graph g, other;
  const graph::Value k = g.input("k", row), v = g.input("v", row);
  const std::vector results = g.apply_all("delta_rule", {g.state("s", square), k, k, v});
  g.output("o", results.at(0));
  g.output("error", results.at(1));
  graph::Program program = graph::Graph::together({{"job", g}}).compile({.device = "cpu"});
  EXPECT_THAT(program.report().program, testing::HasSubstr("input s f32[1, 64]\n"));

  // With |k|² = 1/4, each step takes a quarter off the error.
  std::vector<float> key{0.5, 0, 0, 0, 0, 0, 0, 0}, value(8, 16), o(8), error(8);
  program.bind({{"k", {key.data(), row}},
                {"v", {value.data(), row}},
                {"o", {o.data(), row}},
                {"error", {error.data(), row}}});
  for (const float wanted : {16.0F, 12.0F, 9.0F, 16.0F}) {
    if (wanted == 16) program.reset();
    program.run({});
    EXPECT_THAT(error, testing::Each(wanted));
    EXPECT_THAT(o, testing::Each(16 - 0.75F * wanted));
  }

  const graph::Value x = other.input("x", row), input = other.input("i", square),
                     state = other.state("s", square);
  EXPECT_THAT([&] { other.apply_all("delta_rule", {input, x, x, x}); }, throws("expected a state"));
  EXPECT_THAT([&] { other.apply("delta_rule", {state, x, x, x}); }, throws("`apply_all`"));
}

constexpr std::string_view kUpdating = R"(headrace-program 5
slots 2
arena_bytes 1024
input s f32[1, 64]
input x f32[1, 8]
output y f32[1, 8]
node 0 = s[0]
node 1 = x[0]
node 2 = delta_rule(0, 1, 1, 1) f32[1, 16] decay=1 values=8
node 3 = columns(2) f32[1, 8] from=0
node 4 = columns(2) f32[1, 8] from=8
node 5 = swiglu(3, 4) f32[1, 8] to=y
core 0
memory
  load s[0:1, 0:64] to=f32@0 after=1 send
  load x[0:1, 0:8] to=f32@256 after=1 send
  store s[0:1, 0:64] from=f32@576 recv
  store y[0:1, 0:8] from=f32@896 recv
compute 0
  apply delta_rule out=f32@512 state=f32@0 q=f32@256 k=f32@256 v=f32@256 rows=1 cols=80 decay=1 values=8 recv=2 send
  swiglu out=f32@896 gate=f32@512 up=f32@544 rows=1 cols=8 send
)";

TEST_F(Updates, TheCheckerHoldsTheStateAndEachResultToItsColumns) {
  EXPECT_EQ(verdict(kUpdating), "passes");
  EXPECT_THAT(verdict(kUpdating, {{"from=f32@576", "from=f32@544"}}),
              breaks("wrong result", "s[0:1, 0:64] is to get"));
  EXPECT_THAT(verdict(kUpdating, {{"from=f32@576", "from=f32@0"}}),
              breaks("wrong result", "s[0:1, 0:64] is to get"));
  EXPECT_THAT(verdict(kUpdating, {{"store s[0:1, 0:64]", "store s[0:1, 0:32]"}}),
              breaks("wrong result", "32 elements", "never stored to `s`"));
  for (const char* operands :
       {"gate=f32@544 up=f32@512", "gate=f32@512 up=f32@512", "gate=f32@512 up=f32@576"})
    EXPECT_THAT(verdict(kUpdating, {{"gate=f32@512 up=f32@544", operands}}),
                breaks("wrong result", "no f32 `swiglu`"));
  EXPECT_THAT([] { verdict(kUpdating, {{"from=8", "from=16"}}); }, throws("is a part of it"));
  EXPECT_THAT([] { verdict(kUpdating, {{" from=8", ""}}); }, throws("`columns` has one attribute"));
  EXPECT_THAT([] { verdict(kUpdating, {{"swiglu(3, 4)", "swiglu(3, 0)"}}); },
              throws("used after its update"));
}

TEST_F(Updates, EveryPolicyOrdersThemOnACard) {
  const Machine machine = Machine::hopper();
  uint64_t seed = 0;
  for (const Policy policy : {Policy::kByCost, Policy::kPair, Policy::kQueues, Policy::kReady}) {
    for (const uint32_t heads : {4, 48, 300}) {
      Case c = recurrence(seed++, heads, 128, 3);
      c.output(ops::matvec(c.graph, c.random(kBf16, 130, 64), c.random(kBf16, 128, 64), kF32));
      c.expect_match(*open_adversarial_device(machine, seed), compile(c.graph, machine, {.policy = policy}),
                     kFloatTolerance, 2);
    }
  }
}

TEST_F(Updates, EveryMutantThatPassesGivesTheSameBits) {
  const Machine machine = Machine::hopper(3);
  uint32_t passed = 0, refused = 0;
  for (uint64_t subject = 0; subject < 2; ++subject) {
    const Case c = recurrence(subject, 5, 16, 2);
    const Program original = compile(c.graph, machine);
    const HostTensors expected = c.run(*open_adversarial_device(machine, 0), original, 3);
    for (uint64_t seed = 0; seed < 300; ++seed) {
      const auto [program, change] = mutate(original, seed);
      if (check_program(program)) {
        refused += 1;
        continue;
      }
      passed += 1;
      EXPECT_TRUE(c.run(*open_adversarial_device(machine, seed), program, 3) == expected)
          << change << ' ' << seed;
    }
  }
  EXPECT_GT(passed, 20);
  EXPECT_GT(refused, 200);
}

}  // namespace
}  // namespace headrace
