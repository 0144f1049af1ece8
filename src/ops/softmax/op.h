// out [rows, cols] = exp(a) over its sum in each row, computed from the row's largest. A row with a NaN, with
// +infinity or with nothing but -infinity is all NaN.
#pragma once

#include "isa/operator.h"

namespace headrace::ops {

constexpr uint32_t kSoftmaxScratchBytes = 2 * kComputeWarps * 4;

struct Softmax {
  static constexpr Mnemonic kMnemonics[]{{.name = "softmax", .works_in_place = true, .has_one_rate = true}};

  Place out, a, scratch;
  uint32_t rows = 0, cols = 0;

  void fields(auto field) { HEADRACE_FIELDS(field, out, a, scratch, rows, cols); }
  void signature(Signature& s) const;
  void matches(check::Fit& f) const;
  struct Gpu;
};

/// The µop holds a row whole in the arena, so a longer row goes through reductions instead.
Value softmax(Graph& graph, Value a, DType result);

}  // namespace headrace::ops

namespace headrace::cpu {
void run(const ops::Softmax& uop, Context& context);
}
