#include "check/rules.h"
#include "ops/rope/op.h"

namespace headrace::ops {

void Rope::signature(Signature& s) const {
  s.maps(out, x, rows, cols);
  s.size(head, kMaxCols, 16);
  s.size(cols, kMaxCols, adjacent ? 8 : head);
  s.offset(phase, head - 1, adjacent ? 8 : head);
  s.reads(positions, {kI32}, rows, 1);
  s.reads(frequencies, {kF32}, 1, head / 2);
}

void Rope::matches(Fit& f) const {
  f.needs(0);
  f.needs(1, f.row, 0);
  f.needs(2, 0, 0);
  f.field("head", head, 2 * f.shape(2).cols);
  f.attribute("adjacent", adjacent);
  f.field("phase", phase, f.col % head);
}

}  // namespace headrace::ops
