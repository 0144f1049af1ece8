// Programs over packed weights, against the evaluator on what those widen to.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>

#include "check/edited.h"
#include "compiler/case.h"
#include "compiler/compile.h"
#include "graph/op.h"
#include "isa/text.h"
#include "ops/elementwise/op.h"
#include "ops/experts/op.h"
#include "ops/gather/op.h"
#include "ops/matmul/op.h"
#include "ops/matvec/op.h"
#include "support/devices.h"

namespace headrace {
namespace {

using enum DType;

constexpr std::array kPackedEncodings{Encoding::kBf12,    Encoding::kF16,   Encoding::kFp8,  Encoding::kInt4,
                                      Encoding::kInt4G32, Encoding::kMxfp4, Encoding::kNvfp4};

constexpr float kRoundedWeights = 0x1p-8F;

/// A handler may scale the sums of quantised weights, where the reference has each weight rounded to bf16.
float tolerance_of(Encoding encoding) {
  return encoding <= Encoding::kF16 ? kFloatTolerance : kRoundedWeights;
}

class Packed : public DeviceTest {
 protected:
  /// Over two steps, on the whole machine and on two cores, whose tiles go many times round their ring.
  void expect_match(const Case& c, float tolerance) {
    Machine two_cores = device().machine();
    two_cores.cores = 2;
    c.expect_match(device(), device().machine(), tolerance, 2);
    c.expect_match(device(), two_cores, tolerance, 2);
  }
};
HEADRACE_ON_EVERY_DEVICE(Packed);

Case packed_product(Encoding encoding, uint32_t m, uint32_t n, uint32_t k) {
  Case c;
  const Value x = c.random(kBf16, m, k), weights = c.packed(encoding, n, k);
  c.graph.output("y", ops::matvec(c.graph, x, weights, kF32));
  return c;
}

/// They have an odd band, part of a band, a narrow last tile, two halves of x, a streamed x, and one or two
/// panels of weights.
constexpr std::array<std::array<uint32_t, 3>, 8> kPackedSizes{{{1, 8, 64},
                                                               {1, 301, 2624},
                                                               {3, 88, 576},
                                                               {9, 72, 1088},
                                                               {8, 80, 4160},
                                                               {16, 40, 3072},
                                                               {17, 100, 64},
                                                               {130, 300, 448}}};

TEST_P(Packed, ProductsMatchTheEvaluator) {
  for (const Encoding encoding : kPackedEncodings) {
    for (const auto& [m, n, k] : kPackedSizes) {
      SCOPED_TRACE(fmt::format("{}: {} x {} x {}", name_of(encoding), m, n, k));
      expect_match(packed_product(encoding, m, n, k), tolerance_of(encoding));
    }
  }
}

TEST_P(Packed, LosslessWeightsGiveTheBitsOfRowMajorOnes) {
  for (const auto& [m, n, k] : kPackedSizes) {
    const auto result_of = [&, m = m, n = n, k = k](Encoding encoding) {
      return packed_product(encoding, m, n, k).run(device(), device().machine()).at("y");
    };
    EXPECT_EQ(result_of(Encoding::kBf12), result_of(Encoding::kRows)) << m << " x " << n << " x " << k;
  }
}

TEST_P(Packed, AMatmulTakesInItsSumOrItsGate) {
  for (const DType type : {kBf16, kF32}) {
    for (const Encoding second : {Encoding::kFp8, Encoding::kBf12}) {
      Case c;
      const Value x = c.random(kBf16, 150, 192);
      const auto product = [&](Encoding encoding) {
        return ops::matvec(c.graph, x, c.packed(encoding, 264, 192), kF32);
      };
      const Value term = product(second), addend = c.random(type, 150, 264);
      c.output(ops::add(c.graph, term, addend, type));
      const Value gate = product(Encoding::kFp8), up = product(second);
      c.output(ops::swiglu(c.graph, gate, up, type));
      expect_match(c, kBf16Tolerance);
    }
  }
}

TEST_P(Packed, TwoPanelsOfXShareTheirWeightsAndChangeNoBit) {
  Machine pair = device().machine();
  pair.cores = pair.cluster = kMaxCluster;
  for (const Encoding encoding : kPackedEncodings) {
    // An odd number of tiles across, and of steps.
    const uint32_t cols = encoding == Encoding::kBf12 ? 384 : 128, k = encoding == Encoding::kFp8 ? 64 : 320;
    Case c;
    const Value x = c.random(kBf16, encoding == Encoding::kBf12 ? 512 : 256, k);
    const auto product = [&] { return ops::matvec(c.graph, x, c.packed(encoding, cols, k), kF32); };
    for (const DType type : {kBf16, kF32}) {
      const Value term = product(), addend = c.random(type, c.graph[x].shape.rows, cols);
      c.output(ops::add(c.graph, term, addend, type));
      const Value gate = product(), up = product();
      c.output(ops::swiglu(c.graph, gate, up, type));
    }
    const Program program = compile(c.graph, pair, {.policy = Policy::kStages, .refine = false});
    EXPECT_EQ(to_text(program).find("matmul rows=256") == std::string::npos, encoding == Encoding::kF16);
    c.expect_match(device(), program, kBf16Tolerance);
  }
  const auto result_of = [&](Encoding encoding) {
    return packed_product(encoding, 256, 256, 1024).run(device(), pair).at("y");
  };
  EXPECT_EQ(result_of(Encoding::kBf12), result_of(Encoding::kRows));
}

TEST_P(Packed, AnAbsentExpertIsZeros) {
  for (const Encoding encoding : kPackedEncodings) {
    for (const bool across : {false, true}) {
      Case c;
      const Value slabs = c.integers(1, {2, -1, 0});
      const Value matrix = across ? c.packed(encoding, 48, 4 * 192) : c.packed(encoding, 4 * 192, 128);
      const Value x = c.random(kBf16, 2, across ? 3 * 192 : 128);
      c.output(ops::matvec(c.graph, x, ops::pick(c.graph, matrix, slabs, {192, across}), kF32));
      // The evaluator rounds what it picks to bf16, where a handler keeps all the bits of float16.
      expect_match(c, encoding == Encoding::kF16 ? kRoundedWeights : tolerance_of(encoding));
    }
  }
}

TEST_P(Packed, RowsAreWidenedAsTheyAreGathered) {
  for (const Encoding encoding : kPackedEncodings) {
    Case c;
    const Value table = c.packed(encoding, 77, 704);
    c.output(ops::gather(c.graph, table, c.integers(5, {76, 0, 9, 63, 9})));
    expect_match(c, 0);
  }
}

constexpr std::string_view kPackedProduct = R"(headrace-program 6
slots 2
ring_bytes 49152
arena_bytes 1024
in_flight_bytes 16384

input x bf16[1, 64]
input w bf16[16, 64] encoding=fp8 tile=8x64
output y f32[1, 16]

core 0
memory
  load x[0:1, 0:64] to=bf16@0 after=1 send
  load.tiles w[0:16, 0:64] block=16 send
  store y[0:1, 0:16] from=f32@128 recv
compute 0
  matvec out=f32@128 x=bf16@0 scratch=f32@256 rows=1 cols=16 k=64 block=16 encoding=fp8 recv send
)";

TEST(PackedPrograms, ReadBackFromTheirText) {
  const Program program = parse_program(kPackedProduct, "p");
  EXPECT_EQ(parse_program(to_text(program), "p"), program);
  EXPECT_EQ(program.tensors[1].layout.encoding, Encoding::kFp8);
}

TEST(PackedPrograms, AreRefusedIfAHandlerGetsAnotherEncodingOrTooFewSlots) {
  EXPECT_EQ(verdict(kPackedProduct), "passes");
  EXPECT_THAT(verdict(kPackedProduct, {{"encoding=fp8 recv", "encoding=bf12 recv"}}),
              testing::HasSubstr("takes bf12 tiles"));
  EXPECT_THAT(verdict(kPackedProduct, {{"encoding=fp8 recv", "recv"}}),
              testing::HasSubstr("takes bf16 tiles"));
  EXPECT_THAT(verdict(kPackedProduct, {{"encoding=fp8 tile", "tile"}}),
              testing::HasSubstr("takes fp8 tiles"));
  EXPECT_THAT(verdict(kPackedProduct, {{"slots 2", "slots 1"}}), testing::HasSubstr("holds 2 tiles"));
}

TEST(PackedPrograms, MustKeepTwoPanelsOfXInOrder) {
  Case c;
  const Value product =
      ops::matvec(c.graph, c.random(kBf16, 256, 64), c.packed(Encoding::kFp8, 128, 64), kF32);
  c.output(ops::add(c.graph, product, c.random(kBf16, 256, 128), kBf16));
  const std::string text = to_text(compile(c.graph, Machine::hopper(1), {.refine = false}));
  EXPECT_EQ(verdict(text), "passes");
  for (const std::string_view part : {"[128:256, 0:64]", "[128:256, 0:128] block"}) {
    const std::string first = "[0:128" + std::string(part.substr(part.find(',')));
    EXPECT_THAT(verdict(text, {{part, first}}), breaks("wrong result")) << part;
  }
  EXPECT_THAT(verdict(text, {{"[64:128, 0:64]", "[0:64, 0:64]"}}), breaks("wrong result"));
  EXPECT_THAT(verdict(text, {{"slots 13", "slots 5"}}), breaks("deadlock"));
  EXPECT_THROW(verdict(text, {{"rows=256", "rows=248"}}), InputError);
}

TEST(PackedPrograms, PreferTwoPanelsOfXToSquareTiles) {
  Graph g;
  const Value x = g.input("x", {.rows = 2048, .cols = 4096});
  const Value weights = g.input("w", {.encoding = Encoding::kFp8, .rows = 5120, .cols = 4096});
  g.output("y", ops::matvec(g, x, weights, kBf16));
  EXPECT_THAT(to_text(compile(g, Machine::hopper(108))), testing::HasSubstr("matmul rows=256"));
}

TEST(PackedPrograms, AreInvalidUnlessTheyKeepToAtoms) {
  const std::vector<std::array<std::string_view, 3>> mistakes{
      {"encoding=fp8 tile", "encoding=fp7 tile", "`fp7` is not an encoding"},
      {"w bf16[16, 64]", "w bf16[16, 96]", "multiple of 64 columns"},
      {"output y", "input stack bf16[2, 20, 64] encoding=fp8\noutput y", "multiple of 8 rows"},
      {"input w", "output w", "only a bf16 input"},
      {"tile=8x64", "tile=4x64", "whole bands"},
      {"w[0:16, 0:64]", "w[4:16, 0:64]", "multiple of 8 rows"},
      {"w[0:16, 0:64]", "w[0:16, 0:32]", "multiples of 64"},
      {"load.tiles w[0:16, 0:64] block=16 send", "prefetch w[0:16, 0:64]", "can only be loaded"},
      {"k=64 block=16", "k=64 block=8", "`block`"},
      {"k=64", "k=32", "`k`"},
      {"ring_bytes 49152", "ring_bytes 32768", "`ring_bytes`"},
      {"ring_bytes 49152", "streams 2", "needs `streams 1`"}};
  for (const auto& [from, to, message] : mistakes) {
    EXPECT_THAT(([&, from = from, to = to] { parse_program(edited(kPackedProduct, {{from, to}}), "p"); }),
                testing::ThrowsMessage<InputError>(testing::HasSubstr(std::string(message))))
        << to;
  }
}

}  // namespace
}  // namespace headrace
