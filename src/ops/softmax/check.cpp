#include "check/rules.h"
#include "ops/softmax/op.h"

namespace headrace::ops {

void Softmax::signature(Signature& s) const {
  s.maps(out, a, rows, cols);
  s.scratch(scratch, kSoftmaxScratchBytes);
}

void Softmax::matches(Fit& f) const {
  f.needs(0, f.row, 0);
  f.field("cols", cols, f.shape(0).cols);
}

}  // namespace headrace::ops
