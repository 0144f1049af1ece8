#include "check/rules.h"
#include "ops/argmax/op.h"

namespace headrace::ops {

void Argmax::signature(Signature& s) const {
  s.size(rows, kMaxRows);
  s.size(cols, kMaxCols);
  s.writes(out, {kI32}, rows, 1);
  s.reads(a, kReal, rows, cols);
}

void Argmax::matches(Fit& f) const {
  f.needs(0, f.row, 0);
  f.field("cols", cols, f.shape(0).cols);
}

uint64_t Argmax::bound(const Program& program, const NodeDecl& node) {
  return check::shape_of(program, node.inputs[0]).cols;
}

}  // namespace headrace::ops
