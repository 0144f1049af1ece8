// Products on the tensor cores against the evaluator.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>

#include "compiler/case.h"
#include "compiler/compile.h"
#include "graph/op.h"
#include "isa/text.h"
#include "ops/elementwise/op.h"
#include "ops/matmul/op.h"
#include "ops/matmul/parts.h"
#include "ops/rms_norm/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;
using testing::HasSubstr, testing::Not;

/// Each factor of a GPU's product of f32 keeps 10 bits of its fraction.
constexpr float kTf32Tolerance = 0x1p-9F;

class Matmul : public DeviceTest {
 protected:
  Machine with_cores(uint32_t cores) {
    Machine machine = device().machine();
    machine.cores = cores;
    return machine;
  }

  /// Over two steps, on the whole machine and on one cluster. Returns the cluster's program.
  std::string expect_match(const Case& c, float tolerance, const CompileOptions& options = {}) {
    c.expect_match(device(), compile(c.graph, device().machine(), options), tolerance, 2);
    const Program program = compile(c.graph, with_cores(2), options);
    c.expect_match(device(), program, tolerance, 2);
    return to_text(program);
  }

  static float tolerance_for(DType operands, DType result) {
    if (result == kBf16) return kBf16Tolerance;
    return operands == kF32 && on_gpu() ? kTf32Tolerance : kFloatTolerance;
  }
};
HEADRACE_ON_EVERY_DEVICE(Matmul);

Case product_case(DType operands, uint32_t m, uint32_t n, uint32_t k, DType result) {
  Case c;
  const Value x = c.random(operands, m, k), w = c.random(operands, n, k);
  c.output(c.graph.named("c", ops::matmul(c.graph, x, w, result)));
  return c;
}

TEST_P(Matmul, HasTailsInEveryDimension) {
  const std::vector<std::array<uint32_t, 3>> sizes{{17, 20, 1},    {128, 128, 64},  {129, 257, 65},
                                                   {127, 255, 63}, {256, 512, 200}, {70, 131, 1031}};
  for (const auto& [m, n, k] : sizes) {
    for (const DType operands : {kBf16, kF32}) {
      for (const DType result : {kBf16, kF32}) {
        SCOPED_TRACE(fmt::format("{}x{}x{} {} to {}", m, n, k, name_of(operands), name_of(result)));
        EXPECT_THAT(expect_match(product_case(operands, m, n, k, result), tolerance_for(operands, result)),
                    HasSubstr(" matmul rows="));
      }
    }
  }
}

TEST_P(Matmul, MatchesInEachDecomposition) {
  for (const DType operands : {kBf16, kF32}) {
    const uint32_t k = operands == kBf16 ? 2070 : 1030;
    const Case c = product_case(operands, 34, 264, k, kF32);
    for (const Decomposition& offered : ops::on_tensor_cores(34, 264, k, operands, Encoding::kRows)) {
      SCOPED_TRACE(offered.label);
      const CompileOptions options{.pinned = {{"c", {.decomposition = offered.label}}}, .refine = false};
      c.expect_match(device(), compile(c.graph, with_cores(2), options), tolerance_for(operands, kF32));
    }
  }
}

TEST_P(Matmul, MulticastsChangeNoBit) {
  const Case c = product_case(kBf16, 512, 384, 320, kF32);
  Machine machine = with_cores(2);
  machine.cluster = 2;
  const auto program = [&](bool multicast, uint32_t slots) {
    return compile(c.graph, machine,
                   {.pinned = {{"c", {.multicast = multicast}}}, .slots = slots, .refine = false});
  };
  ASSERT_THAT(to_text(program(true, 0)), HasSubstr("load.multicast"));
  ASSERT_THAT(to_text(program(false, 0)), Not(HasSubstr("load.multicast")));
  const HostTensors alone = c.run(device(), program(false, 0));
  for (const uint32_t slots : {3, 4, 7, 13})
    EXPECT_EQ(c.run(device(), program(true, slots), 3), alone) << slots;
}

TEST_P(Matmul, AbsorbsSumsAndGates) {
  for (const DType addend : {kBf16, kF32}) {
    Case c;
    const Value x = c.random(addend, 140, 300), normed = ops::cast(c.graph, x, kBf16);
    const auto product = [&](Value input, uint32_t outputs) {
      const Value weights = c.random(kBf16, outputs, c.graph[input].shape.cols, 0.06F);
      return ops::matmul(c.graph, input, weights, kF32);
    };
    const Value gate = product(normed, 200), up = product(normed, 200);
    c.output(ops::add(c.graph, x, product(ops::swiglu(c.graph, gate, up, kBf16), 300), addend));
    const std::string text = expect_match(c, kBf16Tolerance, {.refine = false});
    EXPECT_THAT(text, testing::AllOf(HasSubstr(" gated "), HasSubstr(" adds "), Not(HasSubstr("  swiglu ")),
                                     Not(HasSubstr("  add "))));
  }
}

TEST_P(Matmul, LayersShareTheirScratch) {
  constexpr uint32_t kLayers = 4, kRows = 150, kWidth = 136;
  Case c;
  const TensorId weights = c.random_tensor({.planes = kLayers, .rows = kWidth, .cols = kWidth}, 0.08F);
  const Value scale = c.random(kBf16, 1, kWidth);
  Value x = c.random(kBf16, kRows, kWidth);
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    const Value normed = c.graph.named("normed", ops::rms_norm(c.graph, x, scale, 1e-5F, kBf16));
    x = c.graph.named(
        "x", ops::add(c.graph, x, ops::matmul(c.graph, normed, c.graph.plane(weights, layer), kF32), kBf16));
  }
  c.output(x);
  EXPECT_THAT(expect_match(c, kBf16Tolerance), HasSubstr("scratch normed bf16[4, 150, 136] overlaid"));
}

TEST_P(Matmul, HasItsHeadsNormalised) {
  for (const auto& [head, heads] : {std::pair{128U, 5U}, {256U, 9U}, {16U, 3U}}) {
    Case c;
    const Value x = c.random(kBf16, 131, 64), weights = c.random(kBf16, heads * head, 64);
    const Value product = ops::matmul(c.graph, x, weights, kBf16);
    c.output(
        ops::rms_norm(c.graph, product, c.random(kBf16, 1, head), 0.1F, kBf16, {.plus_one = head == 256}));
    c.expect_match(device(), with_cores(2), kBf16Tolerance);
  }
}

TEST(MatmulPrograms, LoseNoSlotToTheProductsOfAFewRows) {
  Graph g;
  const auto normed_product = [&](const std::string& name, uint32_t rows, uint32_t cols) {
    const Value x = g.input(name + "_x", {.rows = rows, .cols = 4096});
    const Value normed = ops::rms_norm(g, x, g.input(name + "_norm", {.cols = 4096}), 1e-5F, kBf16);
    g.output(name, ops::matvec(g, normed, g.input(name + "_weights", {.rows = cols, .cols = 4096}), kF32));
  };
  normed_product("many", 128, 256);
  normed_product("few", 16, 2048);
  EXPECT_GE(compile(g, Machine::hopper(2), {.policy = Policy::kStages, .refine = false}).slots, 10);
}

TEST_P(Matmul, AFewRowsMakeAMatvec) {
  EXPECT_THAT(expect_match(product_case(kBf16, 16, 40, 70, kF32), kFloatTolerance), Not(HasSubstr("matmul")));
}

}  // namespace
}  // namespace headrace
