// The µop: i32 out [rows, 1] = the column of the largest element in each row of a [rows, cols], which is bf16
// or f32. Ties go to the first. A NaN counts as the largest, as in PyTorch and NumPy.
#pragma once

#include "isa/operator.h"

namespace headrace::ops {

struct Argmax {
  static constexpr Mnemonic kMnemonics[]{{.name = "argmax", .has_one_rate = true}};

  Place out, a;
  uint32_t rows = 0, cols = 0;

  void fields(auto field) { HEADRACE_FIELDS(field, out, a, rows, cols); }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  static uint64_t bound(const Program& program, const NodeDecl& node);
  static Value add(Call& call);
  struct Gpu;
};

}  // namespace headrace::ops

namespace headrace::cpu {
void run(const ops::Argmax& uop, Context& context);
}
