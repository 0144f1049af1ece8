// The µop: for each run of `group` columns in each row of x [rows, cols],
//   out = x / sqrt(mean(x * x) + eps) * weight,   with weight [1, group].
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

  void fields(auto field) { HEADRACE_FIELDS(field, out, x, weight, scratch, rows, cols, group, eps); }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  struct Gpu;
};

/// The weight's width is the group: a whole row, or one head.
Value rms_norm(Graph& graph, Value x, Value weight, float eps, DType result);

}  // namespace headrace::ops

namespace headrace::cpu {
void run(const ops::RmsNorm& uop, Context& context);
}
