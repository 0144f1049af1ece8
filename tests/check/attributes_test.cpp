// A µop that computes part of a node must say which part, and agree with the node's attributes.
#include "check/edited.h"
#include "compiler/compile.h"
#include "headrace/error.h"
#include "ops/matvec/op.h"
#include "ops/rope/op.h"

namespace headrace {
namespace {

using enum DType;
using testing::HasSubstr;

/// Two heads of 32 columns.
std::string rope_on(uint32_t cores, ops::Pairs pairs) {
  Graph g;
  const Value x = g.input("x", {.cols = 64}), position = g.input("position", {.dtype = kI32});
  g.output("y", ops::rope(g, x, position, g.input("frequencies", {.dtype = kF32, .cols = 16}), kF32, pairs));
  return to_text(compile(g, Machine::hopper(cores), {.refine = false}));
}

TEST(Attributes, ThePhaseOfRopeIsWhereItsColumnsStart) {
  const std::string program = rope_on(8, ops::Pairs::kAdjacent);
  EXPECT_EQ(verdict(program), "passes");
  EXPECT_THAT(verdict(program, {{"phase=8", "phase=16"}}),
              breaks("wrong result", "`phase` is 16, but should be 8"));
  EXPECT_THAT(verdict(program, {{" phase=24", ""}}),
              breaks("wrong result", "`phase` is 0, but should be 24"));
}

TEST(Attributes, ThePairsOfRopeAreThoseOfTheGraph) {
  const std::string adjacent = rope_on(1, ops::Pairs::kAdjacent), halves = rope_on(1, ops::Pairs::kHalves);
  EXPECT_EQ(verdict(halves), "passes");
  EXPECT_THAT(verdict(halves, {{"head=32", "head=32 adjacent"}}),
              breaks("wrong result", "`adjacent` is 1, but should be 0"));
  EXPECT_THAT(verdict(adjacent, {{"head=32 adjacent", "head=32"}}),
              breaks("wrong result", "`adjacent` is 0, but should be 1"));
}

TEST(Attributes, APhaseThatNoHandlerTakesIsRefused) {
  const auto expect_refusal = [](ops::Pairs pairs, std::string_view fields, const char* message) {
    EXPECT_THAT([&] { verdict(rope_on(1, pairs), {{"head=32", fields}}); },
                testing::ThrowsMessage<InputError>(HasSubstr(message)));
  };
  expect_refusal(ops::Pairs::kAdjacent, "head=32 phase=4", "`phase` is 4, but must be a multiple of 8");
  expect_refusal(ops::Pairs::kAdjacent, "head=32 phase=32", "`phase` is 32");
  expect_refusal(ops::Pairs::kHalves, "head=32 phase=8", "`phase` is 8, but must be a multiple of 32");
}

TEST(Attributes, APartialProductSumsOverTheColumnsOfItsNode) {
  Graph g;
  const Value x = g.input("x", {.cols = 3072});
  g.output("y", ops::matvec(g, x, g.input("w", {.rows = 8, .cols = 3072}), kF32));
  const std::string program = to_text(compile(
      g, Machine::hopper(2), {.pinned = {{"matvec", {.decomposition = "along K in 2"}}}, .refine = false}));
  EXPECT_EQ(verdict(program), "passes");

  // The graph says one thing, and the µops do another.
  EXPECT_THAT(verdict(program, {{"from=1024 k=2048", "from=0 k=2048"}}), breaks("wrong result"));
  EXPECT_THAT(verdict(program, {{"from=1024 k=2048", "from=1024 k=1024"}}),
              breaks("wrong result", "`k` is 2048, but should be 1024"));
  EXPECT_THAT(verdict(program, {{" from=0 k=1024", ""}}), breaks("wrong result", "computes no part of"));

  // One operand comes from other columns.
  EXPECT_THAT(verdict(program, {{"x[0:1, 1024:3072]", "x[0:1, 0:2048]"}}), breaks("wrong result"));
  EXPECT_THAT(verdict(program, {{"w[0:8, 1024:3072]", "w[0:8, 0:2048]"}}), breaks("wrong result"));
}

}  // namespace
}  // namespace headrace
