// Functions of each element.
#pragma once

#include <cmath>

#include "headrace/operator.h"
#include "ops/general/arithmetic.h"

namespace headrace::general {

struct Unary {
  static constexpr auto kName = "unary";
  static constexpr std::array kInputs{"a"};

  enum Function : uint8_t {
    kRelu,
    kGelu,
    kGeluTanh,
    kSilu,
    kSigmoid,
    kTanh,
    kExp,
    kLog,
    kSqrt,
    kRsqrt,
    kAbs,
    kReciprocal
  };
  static constexpr std::array kFunctions{"relu", "gelu", "gelu_tanh", "silu",  "sigmoid", "tanh",
                                         "exp",  "log",  "sqrt",      "rsqrt", "abs",     "reciprocal"};

  Function function = kRelu;

  void fields(auto field) { field("function", function); }

  Shape infer(op::Shapes in, DType result) const {
    op::expect(function < kFunctions.size(), "`function` to be below 12");
    return {result, in[0].rows, in[0].cols};
  }

  static op::Footprint footprint(Region piece) { return {{{piece}}}; }

  void reference(op::Matrices in, Matrix out) const {
    out.fill([&](uint32_t row, uint32_t col) { return exactly(in[0](row, col)); });
  }

  HEADRACE_HANDLER void run(auto& on) const {
    const auto a = on.in(0), out = on.out();
    on.for_each_cell(on.piece.rows, on.piece.cols,
                     [&](uint32_t row, uint32_t col) { out.set(row, col, of(a.get(row, col))); });
  }

 private:
  static constexpr double kRootHalf = 0.7071067811865476, kGeluSlope = 0.7978845608028654,
                          kGeluCubic = 0.044715;

  double exactly(double x) const {
    switch (function) {
      case kRelu: return x < 0 ? 0 : x;
      case kGelu: return x / 2 * std::erfc(-x * kRootHalf);
      case kGeluTanh: return x / 2 * (1 + std::tanh(kGeluSlope * (x + kGeluCubic * x * x * x)));
      case kSilu: return x / (1 + std::exp(-x));
      case kSigmoid: return 1 / (1 + std::exp(-x));
      case kTanh: return std::tanh(x);
      case kExp: return std::exp(x);
      case kLog: return std::log(x);
      case kSqrt: return std::sqrt(x);
      case kRsqrt: return 1 / std::sqrt(x);
      case kAbs: return std::abs(x);
      default: return 1 / x;
    }
  }

  HEADRACE_HANDLER float of(float x) const {
    constexpr auto kHalf = static_cast<float>(kRootHalf), kSlope = static_cast<float>(2 * kGeluSlope),
                   kCubic = static_cast<float>(kGeluCubic);
    switch (function) {
      case kRelu: return maximum(x, 0);
      case kGelu: return 0.5F * x * (1 + erff(x * kHalf));
      case kGeluTanh:  // 1 + tanh(y) is twice the sigmoid of 2y
      case kSilu:
      case kSigmoid: {
        const float y = function == kGeluTanh ? kSlope * (x + kCubic * x * x * x) : x;
        return quotient(function == kSigmoid ? 1 : x, 1 + expf(-y));
      }
      case kTanh: return tanhf(x);
      case kExp: return expf(x);
      case kLog: return logf(x);
      case kSqrt: return root(x);
      case kAbs: return fabsf(x);
      default: return quotient(1, function == kRsqrt ? root(x) : x);
    }
  }
};

struct Affine {
  static constexpr auto kName = "affine";
  static constexpr std::array kInputs{"a"};

  float scale = 1, shift = 0;

  void fields(auto field) { HEADRACE_FIELDS(field, scale, shift); }

  static Shape infer(op::Shapes in, DType result) { return {result, in[0].rows, in[0].cols}; }
  static op::Footprint footprint(Region piece) { return {{{piece}}}; }

  void reference(op::Matrices in, Matrix out) const {
    out.fill([&](uint32_t row, uint32_t col) { return std::fma(in[0](row, col), scale, shift); });
  }

  HEADRACE_HANDLER void run(auto& on) const {
    const auto a = on.in(0), out = on.out();
    on.for_each_cell(on.piece.rows, on.piece.cols, [&](uint32_t row, uint32_t col) {
      out.set(row, col, fmaf(a.get(row, col), scale, shift));
    });
  }
};

}  // namespace headrace::general
