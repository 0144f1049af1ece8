// The µop: for each run of `group` columns in each row of x [rows, cols],
//   out = x / sqrt(mean(x * x) + eps) * weight,   with weight [1, group].
// With `plus_one`, it multiplies by 1 + weight. With `adds`, `addend` [rows, cols] is then added, and with
// `scales` too, the sum is multiplied by `scalar` [1, 1].
// Operands are bf16 or f32. `group` divides `cols`, and is a multiple of 8 unless it equals `cols`.
#pragma once

#include "isa/operator.h"

namespace headrace::ops {

constexpr uint32_t kRmsNormScratchBytes = kComputeWarps * 4;

struct RmsNorm {
  static constexpr Mnemonic kMnemonics[]{{.name = "rms_norm", .works_in_place = true, .attribute = "eps"}};

  Place out, x, weight, scratch;
  uint32_t rows = 0, cols = 0, group = 0;
  float eps = 0;
  Place addend, scalar;
  Flag plus_one, adds, scales;

  void fields(auto field) {
    HEADRACE_FIELDS(field, out, x, weight, addend, scalar, scratch, rows, cols, group, eps, plus_one, adds,
                    scales);
  }
  bool omits(std::string_view place) const {
    return place == "addend" ? !adds : place == "scalar" && !scales;
  }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  struct Gpu;

  /// A GPU can give a thread to each pair of such a µop's columns.
  HEADRACE_PORTABLE bool is_of_few_heads() const {
    return !adds && (group == 64 || group == 128 || group == 256) && rows == 1 && cols <= 1024 &&
           x.dtype() == DType::kF32;
  }
};

struct NormOptions {
  bool plus_one = false;
  /// A residual stream that the norm is added to, and a number [1, 1] that multiplies their sum.
  std::optional<Value> addend{}, scalar{};
};

/// The weight's width is the group: a whole row, or one head.
Value rms_norm(Graph& graph, Value x, Value weight, float eps, DType result, const NormOptions& options = {});

}  // namespace headrace::ops

namespace headrace::cpu {
void run(const ops::RmsNorm& uop, Context& context);
}
