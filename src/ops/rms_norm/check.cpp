#include "check/rules.h"
#include "ops/rms_norm/op.h"

namespace headrace::ops {

void RmsNorm::signature(Signature& s) const {
  s.maps(out, x, rows, cols);
  s.size(group, cols, group == cols ? 1 : 8);
  s.size(cols, kMaxCols, group);
  s.reads(weight, kReal, 1, group);
  s.scratch(scratch, kRmsNormScratchBytes);
}

void RmsNorm::matches(Fit& f) const {
  f.needs(0);
  f.needs(1, 0, 0);
  f.field("group", group, f.shape(1).cols);
  f.field("eps", eps, f.real("eps"));
  f.starts_on(group);
}

}  // namespace headrace::ops
