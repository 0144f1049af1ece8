// Which µops a GPU does together. This needs no card.
#include "runtime/cuda/fusion.h"

#include <gmock/gmock.h>

#include <vector>

#include "isa/registry.h"
#include "ops/elementwise/op.h"
#include "ops/epilogue.h"
#include "ops/matvec/op.h"
#include "ops/rms_norm/op.h"
#include "ops/rope/op.h"

namespace headrace::gpu::fusion {
namespace {

using ops::Elementwise;
using ops::Epilogue;
using testing::ElementsAre;

constexpr uint32_t kCols = 128;

/// Places with different numbers do not overlap.
constexpr Place place(uint32_t number, DType dtype = DType::kF32) { return {dtype, number * 8192, 0}; }
constexpr Place kX = place(0, DType::kBf16), kScratch = place(1), kFirst = place(2), kSecond = place(3),
                kOther = place(4), kOut = place(5, DType::kBf16);

Uop product(Place out, Place x = kX) {
  return make_uop(ops::Matvec{
      .out = out, .x = x, .scratch = kScratch, .rows = 1, .cols = kCols, .k = 64, .block = kCols});
}

Uop map(Elementwise::Variant variant, Place out, Place a, Place b, uint32_t cols = kCols) {
  return make_uop(Elementwise{.out = out, .a = a, .b = b, .rows = 1, .cols = cols, .variant = variant});
}

Uop norm(Place x) {
  return make_uop(ops::RmsNorm{
      .out = x, .x = x, .weight = kX, .scratch = kScratch, .rows = 1, .cols = kCols, .group = kCols});
}

Uop rope(Place out, Place x, bool adjacent = true) {
  return make_uop(ops::Rope{.out = out,
                            .x = x,
                            .positions = place(6, DType::kI32),
                            .frequencies = place(7),
                            .rows = 1,
                            .cols = kCols,
                            .head = kCols,
                            .adjacent = adjacent});
}

std::vector<uint32_t> run_lengths(std::vector<Uop> section) {
  fuse_small_uops(section);
  std::vector<uint32_t> lengths;
  for (size_t pc = 0; pc < section.size(); pc += lengths.back())
    lengths.push_back(1 + ops::count_fused(section[pc]));
  return lengths;
}

TEST(Fusion, AProductTakesInASumOrARope) {
  EXPECT_THAT(
      run_lengths({product(kFirst), map(Elementwise::kAdd, kOut, kOther, kFirst), product(kFirst),
                   map(Elementwise::kAdd, kFirst, kFirst, kOther), product(kFirst), rope(kOut, kFirst)}),
      ElementsAre(2, 2, 2));
}

TEST(Fusion, AGatedMlpIsOneRunThatSendsTheToken) {
  std::vector section{product(kFirst), product(kSecond), map(Elementwise::kSwiglu, kOut, kFirst, kSecond)};
  section.back().send = 1;
  fuse_small_uops(section);
  EXPECT_EQ(ops::count_fused(section[0]), 2);
  EXPECT_EQ(section[0].send, 1);
  const auto& epilogue = section[1].as<Epilogue>();
  EXPECT_EQ(epilogue.kind, Epilogue::kSwiglu);
  EXPECT_EQ(epilogue.result.offset(), kSecond.offset());
  EXPECT_EQ(epilogue.other.offset(), kFirst.offset());
}

TEST(Fusion, ProductsOfDifferentInputsStayApart) {
  EXPECT_THAT(run_lengths({product(kFirst), product(kSecond, place(6, DType::kBf16)),
                           map(Elementwise::kSwiglu, kOut, kFirst, kSecond)}),
              ElementsAre(1, 2));
}

TEST(Fusion, TwoNormsGoSideBySideOnlyIfTheyAreIndependent) {
  EXPECT_THAT(run_lengths({norm(kFirst), rope(kOut, kFirst), norm(kSecond), rope(kOther, kSecond)}),
              ElementsAre(4));
  EXPECT_THAT(run_lengths({norm(kFirst), rope(kSecond, kFirst), norm(kSecond), rope(kOther, kSecond)}),
              ElementsAre(2, 2));
}

TEST(Fusion, NothingIsFusedWhoseOrderCouldShow) {
  const Uop sum = map(Elementwise::kAdd, kOut, kOther, kFirst);
  Uop sends = product(kFirst), receives = sum;
  sends.send = receives.recv = 1;
  const Place rounded = place(2, DType::kBf16);
  for (const std::vector<Uop>& section : std::vector<std::vector<Uop>>{
           {sends, sum},
           {product(kFirst), receives},
           {product(kFirst), map(Elementwise::kAdd, kX, kOther, kFirst)},
           {product(kFirst), map(Elementwise::kAdd, kScratch, kOther, kFirst)},
           {product(kFirst), map(Elementwise::kAdd, kOut, kFirst.from(0, 8), kFirst)},
           {product(kFirst), map(Elementwise::kAdd, kOut, kFirst, kFirst)},
           {product(kFirst), map(Elementwise::kAdd, kOut, kOther, kFirst, kCols / 2)},
           {product(rounded), map(Elementwise::kAdd, kOut, kOther, rounded)},
           {product(kFirst), map(Elementwise::kSwiglu, kOut, kFirst, kOther)},
           {product(kFirst), rope(kOut, kFirst, false)}})
    EXPECT_THAT(run_lengths(section), ElementsAre(1, 1));
}

}  // namespace
}  // namespace headrace::gpu::fusion
