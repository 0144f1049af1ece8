// A step of the GEMMs on each Highway target. On AVX-512 it multiplies pairs of bf16, or uses AMX, if it can.
#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "cpu/lone_context.h"
#include "cpu/targets.h"
#include "ops/matmul/cpu_step.h"

namespace headrace::cpu {
namespace {

class Gemm : public OnEachTarget {
 protected:
  /// The operands and the result lie among NaNs.
  void expect_product(DType type, uint32_t rows, uint32_t cols, uint32_t k, bool transposed) {
    SCOPED_TRACE(testing::Message() << name_of(type) << " " << rows << " x " << cols << " x " << k);
    const Values x = random_values(rows, k, random_);
    const Values weights = transposed ? random_values(k, cols, random_) : random_values(cols, k, random_);
    LoneContext context;
    const auto step = std::make_unique<GemmStep>(rows, type, Encoding::kRows);
    std::vector<Column> sums(kPanelRows);
    step->set_x(context.at(context.put(type, x)), k);
    const auto multiply = transposed ? &GemmStep::multiply_transposed : &GemmStep::multiply;
    (*step.*multiply)(context.at(context.put(type, weights)), cols, sums.data());
    const Place out = context.place(DType::kF32, rows, cols);
    from_columns(sums.data(), rows, cols, context.at(out));

    for (uint32_t i = 0; i < rows * cols; ++i) {
      const uint32_t row = i / cols, col = i % cols;
      double exact = 0, magnitude = 0;
      for (uint32_t j = 0; j < k; ++j) {
        const double term = x(row, j) * (transposed ? weights(j, col) : weights(col, j));
        exact += term;
        magnitude += std::abs(term);
      }
      ASSERT_NEAR(context.get(out, row, col), exact, 0x1p-21 * magnitude) << row << ", " << col;
    }
    EXPECT_TRUE(std::isnan(context.get(out, rows - 1, cols)));
  }

  uint32_t up_to(uint32_t most) { return 1 + random_() % most; }

 private:
  std::mt19937 random_{1};
};

INSTANTIATE_TEST_SUITE_P(, Gemm, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), target_name);

TEST_P(Gemm, AStepMatchesForEveryTail) {
  for (uint32_t k = 1; k <= 2 * kAtomCols; ++k)
    expect_product(k <= 32 && k % 3 == 0 ? DType::kF32 : DType::kBf16, up_to(70), up_to(40), k, false);
  expect_product(DType::kBf16, kPanelRows, kPanelRows, kAtomCols, false);
}

TEST_P(Gemm, SoDoesOneThatReadsSomeWeightsInPlaceAndWidensTheRest) {
  for (uint32_t cols = 29; cols <= kPanelRows; cols += 7) {
    expect_product(DType::kBf16, up_to(kPanelRows), cols, 32 * up_to(4), false);
    expect_product(DType::kF32, up_to(kPanelRows), cols, 32, false);
  }
}

TEST_P(Gemm, SoDoesOneWithTransposedWeights) {
  for (uint32_t cols = 1; cols <= kPanelRows; cols += 9) {
    expect_product(DType::kBf16, up_to(kPanelRows), cols, kAtomCols, true);
    expect_product(DType::kBf16, up_to(kPanelRows), cols, up_to(kAtomCols), true);
  }
}

}  // namespace
}  // namespace headrace::cpu
