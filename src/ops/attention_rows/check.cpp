#include "check/rules.h"
#include "ops/attention_rows/op.h"

namespace headrace::ops {

void AttentionRows::signature(Signature& s) const {
  s.size(rows, kPanelRows);
  s.size(head, 128, 64);
  s.offset(row, kMaxCols);
  s.offset(window, INT32_MAX);
}

void AttentionRows::matches(Fit& f) const {
  const uint32_t kv_col = Attention{.cols = head, .head = head, .scale = scale}.matches_heads(f);
  f.attribute("window", window);
  f.field("row", row, f.row);
  f.needs(kQ);
  f.needs(kK, first_fresh_key(row, window), kv_col);
  f.needs(kV, first_fresh_key(row, window), kv_col);
  f.needs(kPages, 0, 0);

  const Term start = f.element(kPositions, 0, 0);
  const Range starts = f.tables.range_of(start);
  f.field("first", first, window == 0 ? Term{} : start.plus(int64_t{row} + 1 - window));
  f.field("last", last, start);
  f.expect(starts.least >= 0 && starts.most + row + rows <= INT32_MAX,
           "no precondition keeps the positions from being negative or wrapping");
}

void AttentionRows::takes(Taker& t) const {
  const check::Rect fresh{0, row + rows - first_fresh_key(row, window), 0, head};
  t.expect(kBf16, panel(kBf16));
  t.runs({{kQ, {0, rows, 0, head}}});
  Attention{.head = head, .first = first, .last = last}.takes(t);
  t.expect(kBf16, key_block(head));
  t.runs({{kK, fresh}, {kV, fresh}});
  t.holds(4);  // two blocks
  t.gives(kBf16, rows, head);
}

}  // namespace headrace::ops
