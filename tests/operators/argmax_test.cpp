#include <gmock/gmock.h>

#include <cmath>

#include "check/edited.h"
#include "compiler/case.h"
#include "compiler/compile.h"
#include "ops/apply/op.h"
#include "ops/gather/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;

Value argmax(Graph& graph, Value a) { return ops::apply(graph, "argmax", {a}, {}, kF32); }

class Argmax : public DeviceTest {};
HEADRACE_ON_EVERY_DEVICE(Argmax);

TEST_P(Argmax, MatchesTheEvaluatorForAnyShape) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Case c(seed);
    // Long rows of bf16 have ties.
    c.output(argmax(
        c.graph, c.random(seed % 2 == 0 ? kBf16 : kF32, 1 + c.below(70), 1 + c.below(seed < 4 ? 40 : 3000))));
    c.expect_match(device(), device().machine(), 0);
  }
}

TEST_P(Argmax, TakesTheFirstOfEqualsAndCountsNanAsTheLargest) {
  Case c;
  const Value a = c.random(kF32, 4, 3);
  c.data(a) = {-1, 2, 2, -0.0F, 0, -1, INFINITY, NAN, NAN, -INFINITY, -INFINITY, -INFINITY};
  c.graph.output("y", argmax(c.graph, a));
  const auto as_integer = [](int32_t column) { return testing::ResultOf(bits_as<int32_t, float>, column); };
  EXPECT_THAT(c.run(device(), device().machine()).at("y"),
              testing::ElementsAre(as_integer(1), as_integer(0), as_integer(1), as_integer(0)));
}

TEST(ArgmaxRules, TheCheckerHoldsItToWholeRows) {
  Graph g;
  g.output("y", argmax(g, g.input("x", {.rows = 2, .cols = 40})));
  const std::string text = to_text(compile(g, Machine::cpu(1)));
  EXPECT_EQ(verdict(text), "passes");
  EXPECT_THAT(verdict(text, {{"cols=40", "cols=39"}}), breaks("wrong result", "`cols` is 39"));
}

TEST(ArgmaxRules, ItsResultMayIndexATableWithARowForEachColumn) {
  const auto lookup = [](uint32_t table_rows) {
    Graph g;
    const Value best = argmax(g, g.input("x", {.rows = 2, .cols = 40}));
    g.output("y", ops::gather(g, g.input("table", {.rows = table_rows, .cols = 8}), best));
    return to_text(compile(g, Machine::cpu(1), {.check = false}));
  };
  EXPECT_EQ(verdict(lookup(40)), "passes");
  EXPECT_THAT(verdict(lookup(39)), breaks("out of bounds", "below the 39 rows"));
}

TEST(ArgmaxRules, AWrongCallIsRefused) {
  Graph g;
  const Value x = g.input("x", {.cols = 8}), ids = g.input("ids", {.dtype = kI32});
  const auto refuses = [](const char* message) {
    return testing::ThrowsMessage<InputError>(testing::HasSubstr(message));
  };
  EXPECT_THAT([&] { argmax(g, ids); }, refuses("`ids` is i32"));
  EXPECT_THAT([&] { ops::apply(g, "argmax", {x, x}, {}, kF32); }, refuses("got 2 inputs; expected a"));
  EXPECT_THAT([&] { ops::apply(g, "argmax", {x}, {{"axis", 0}}, kF32); }, refuses("no field `axis`"));
}

}  // namespace
}  // namespace headrace
