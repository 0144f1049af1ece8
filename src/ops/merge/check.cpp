#include "check/rules.h"
#include "ops/merge/op.h"

namespace headrace::ops {

void Merge::signature(Signature& s) const {
  s.size(rows, kMaxRows);
  s.size(head, 128, 64);
  s.size(cols, kMaxCols, head);
  s.writes(out, {kBf16}, 1, cols);
  s.reads(parts, {kF32}, rows, cols / head * part_cols(head));
  s.reads(owners, {kI32}, rows, 1);
}

void Merge::matches(Fit& f) const {
  f.attribute("head", head);
  f.field("rows", rows, f.shape(0).rows);
  f.starts_on(part_cols(head));
  f.needs(0, 0, f.col);
  f.needs(1, 0, 0);
  f.row = row;
  f.col = f.col / part_cols(head) * head;
}

}  // namespace headrace::ops
